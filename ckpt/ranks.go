package ckpt

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/text"
)

// Each rank of a distributed job writes files of its own, and a large model is cut
// into shards. Both are numbered, so a gap in the numbers is a missing file. Some
// names also give the total.

var (
	// In Megatron's mp_rank_00_001 the second number is the pipeline's rank.
	rankNumber = text.Pattern(`(?:rank[_-]?|^rng_state_|^random_states_)(\d{1,6})(?:_(\d{3})\b)?`)
	rankTotal  = text.Pattern(`world_size_(\d{1,6})|rank\d+-of-(\d{1,6})`)
	shardCount = text.Pattern(`-(\d{5})-of-(\d{5})`)
)

// hasRank reports whether a name has the number of a process in it, and not of a LoRA's rank.
func hasRank(name string) bool {
	return strings.Contains(name, "rank") && rankNumber().MatchString(name) && !strings.Contains(name, "lora_rank")
}

// A numbering is the names that differ in one number.
type numbering struct {
	before, after string
	width         int // of the shortest number, which may be padded with zeros
	numbers       []int
	first         int // the number that must come first
	total         int // 0 if the names do not say
}

// checkNumbering returns the flaw of a folder in which a rank or a shard is missing.
func checkNumbering(names []string) *flaw {
	all := map[string]*numbering{}
	add := func(name string, start, end, first, total int) {
		key := name[:start] + "#" + name[end:]
		if all[key] == nil {
			all[key] = &numbering{before: name[:start], after: name[end:], width: end - start, first: first, total: total}
		}
		all[key].width = min(all[key].width, end-start)
		all[key].numbers = append(all[key].numbers, int(value(name[start:end])))
	}
	for _, name := range names {
		if at := shardCount().FindStringSubmatchIndex(name); at != nil {
			add(name, at[2], at[3], 1, int(value(name[at[4]:at[5]])))
		}
		if strings.Contains(name, "lora_rank") {
			continue
		}
		for _, at := range rankNumber().FindAllStringSubmatchIndex(name, -1) {
			add(name, at[2], at[3], 0, totalRanks(name))
			if at[4] >= 0 {
				add(name, at[4], at[5], 0, 0)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if name := all[key].firstMissing(); name != "" {
			return missing(name)
		}
	}
	return nil
}

func totalRanks(name string) int {
	match := rankTotal().FindStringSubmatch(name)
	if match == nil {
		return 0
	}
	total, _ := strconv.Atoi(match[1] + match[2]) // one of them, and only digits
	return total
}

// firstMissing returns the first name that should be there and is not, or "".
func (n *numbering) firstMissing() string {
	slices.Sort(n.numbers)
	numbers := slices.Compact(n.numbers)
	next := min(n.first, numbers[0]) // TensorFlow counts shards from 0
	// Without a shared disk, the second of two nodes has the random states 8 to 15 alone.
	isRandomState := n.before == "rng_state_" || n.before == "random_states_"
	if isRandomState && len(numbers) > 1 && numbers[0]%len(numbers) == 0 {
		next = numbers[0]
	}
	for _, number := range numbers {
		if number != next {
			break
		}
		next++
	}
	if next > numbers[len(numbers)-1] && len(numbers) >= n.total {
		return ""
	}
	return fmt.Sprintf("%s%0*d%s", n.before, n.width, next, n.after)
}
