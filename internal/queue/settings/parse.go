package settings

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/duration"
)

const keys = "ledger, headroom, gpus_per_user, jobs_per_gpu, default_time, max_time, max_wait and enforce"

// parse returns the settings in a TOML document. Its errors start with "line N".
func parse(data []byte) (Settings, error) {
	// The decoder checks the whole document, but only the parser tells where a key is.
	if err := toml.Unmarshal(data, new(map[string]any)); err != nil {
		line := 1
		if where, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ = where.Position()
		}
		return Settings{}, fmt.Errorf(`line %d: %w; write one key a line, with quotes round text, as in max_time = "48h"`, line, err)
	}
	var s Settings
	var parser unstable.Parser
	parser.Reset(data)
	for parser.NextExpression() {
		node := parser.Expression()
		var parts []string
		line := 0
		for part := node.Key(); part.Next(); {
			parts = append(parts, string(part.Node().Data))
			line = parser.Shape(part.Node().Raw).Start.Line
		}
		key := text.Truncate(strings.Join(parts, "."), 40)
		if node.Kind != unstable.KeyValue {
			return Settings{}, fmt.Errorf("line %d: the file has no sections; remove [%s] and keep the keys under it", line, key)
		}
		if err := s.set(key, string(node.Value().Data)); err != nil {
			return Settings{}, fmt.Errorf("line %d: %s: %w", line, key, err)
		}
	}
	return s, nil
}

// set takes one key, with its value as written but without quotes.
func (s *Settings) set(key, value string) (err error) {
	value = strings.TrimSpace(value)
	switch strings.ReplaceAll(strings.ToLower(key), "-", "_") {
	case "ledger":
		s.Ledger = value
		if !filepath.IsAbs(value) {
			err = errors.New(`want a full path, such as "/var/lib/berth"`)
		}
	case "headroom":
		s.Headroom, err = parseFraction(value)
	case "gpus_per_user":
		s.GPUsPerUser, err = parseCount(value)
	case "jobs_per_gpu":
		s.JobsPerGPU, err = parseCount(value)
	case "default_time":
		s.DefaultTime, err = parseTime(value)
	case "max_time":
		s.MaxTime, err = parseTime(value)
	case "max_wait":
		s.MaxWait, err = parseTime(value)
		if s.MaxWait > policy.DefaultMaxWait {
			err = errors.New(`it can only be shortened; want "7d" or less`)
		}
	case "enforce":
		s.Enforce = strings.ToLower(value)
		if !slices.Contains([]string{"watch", "driver", "off"}, s.Enforce) {
			err = errors.New(`want "watch", "driver" or "off"`)
		}
	default:
		err = errors.New("there is no such key; the keys are " + keys)
	}
	if err == nil && s.MaxTime > 0 && s.DefaultTime > s.MaxTime {
		err = errors.New("default_time is longer than max_time; shorten the one or lengthen the other")
	}
	return err
}

func parseFraction(value string) (float64, error) {
	number, isPercent := strings.CutSuffix(value, "%")
	fraction, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if isPercent {
		fraction /= 100
	}
	if err == nil && fraction >= 0 && fraction < 1 {
		return fraction, nil
	}
	return 0, errors.New(`want a fraction below 1, such as 0.05 or "5%"`)
}

func parseCount(value string) (int, error) {
	n, err := strconv.ParseInt(value, 0, 32)
	if err != nil || n < 1 {
		return 0, errors.New("want a whole number from 1 up; leave the key out for no limit")
	}
	return int(n), nil
}

// parseTime refuses a bare number. Whoever writes max_time = 48 means hours, and a
// flag would take it for seconds.
func parseTime(value string) (time.Duration, error) {
	if _, err := strconv.ParseFloat(value, 64); err == nil {
		return 0, fmt.Errorf(`a time needs a unit, as in "%[1]sh" or "%[1]ss"`, text.Truncate(value, 20))
	}
	d, err := duration.Parse(value)
	if err == nil && d == 0 {
		err = errors.New("want a time above zero; leave the key out for no limit")
	}
	return d, err
}
