// Package sweep turns one command line into many jobs: every combination of some
// parameters, for one command or for each line of a file.
package sweep

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text"
)

// The limits of one sweep.
const (
	MaxJobs  = 100_000
	maxBytes = 128 << 20 // of all its commands together
	// maxArgument is under Linux's limit of 128 KiB for one argument.
	maxArgument = 100 << 10
)

// A Job is one command of a sweep, and its name if the user gave one.
type Job struct {
	Name string
	Args []string
}

type parameter struct {
	name   string
	values []string
}

func (p parameter) placeholder() string { return "{" + p.name + "}" }

var (
	validName      = text.Pattern(`^[\pL_][\pL\pN_.-]*$`)
	anyPlaceholder = text.Pattern(`(?:^|[^$])(\{[\pL_][\pL\pN_.-]*\})`)
)

// Expand returns a job for each command and each combination of params, such as
// "lr=1e-3,1e-4". The last parameter changes fastest. A value takes the place of {lr} as plain
// text, in the arguments and in name.
func Expand(commands [][]string, name string, params []string) ([]Job, error) {
	parameters, err := parseAll(params)
	if err != nil {
		return nil, err
	}
	combinations := 1
	for _, p := range parameters {
		if err := checkUse(p, parameters, commands, name); err != nil {
			return nil, err
		}
		combinations = min(combinations*len(p.values), MaxJobs+1)
	}
	if combinations*len(commands) > MaxJobs {
		return nil, fmt.Errorf("this sweep has more than %d jobs, which is the limit; give fewer values, or split it", MaxJobs)
	}
	jobs := make([]Job, 0, combinations*len(commands))
	room := maxBytes
	for _, command := range commands {
		for combination := range combinations {
			values := valuesOf(parameters, combination)
			job := Job{Name: fill(name, values), Args: make([]string, len(command))}
			for i, arg := range command {
				job.Args[i] = fill(arg, values)
				room -= len(job.Args[i]) + 1
			}
			if room < 0 {
				return nil, fmt.Errorf("the commands of this sweep take more than %d MiB, which is the limit; split it", maxBytes>>20)
			}
			jobs = append(jobs, job)
		}
	}
	return jobs, nil
}

func parseAll(params []string) ([]parameter, error) {
	var parameters []parameter
	for _, param := range params {
		p, err := parse(param)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(parameters, func(earlier parameter) bool { return earlier.name == p.name }) {
			return nil, fmt.Errorf("--param %s is given twice; list all its values in one, as in --param %[1]s=1,2", p.name)
		}
		parameters = append(parameters, p)
	}
	return parameters, nil
}

func parse(param string) (parameter, error) {
	name, list, hasValues := strings.Cut(param, "=")
	p := parameter{name: strings.TrimSpace(name), values: split(list)}
	switch {
	case !hasValues || !validName().MatchString(p.name):
		return p, fmt.Errorf("--param %.60q must be a name, = and values, as in --param lr=1e-3,1e-4", param)
	case slices.Contains(p.values, ""):
		return p, fmt.Errorf("--param %s has an empty value; look for a stray comma, or a space after one and no quotes", p.name)
	}
	return p, nil
}

// split cuts a list at its commas, except those after a backslash or inside brackets.
func split(list string) []string {
	nests := bracketsBalance(list)
	var values []string
	var value []byte
	depth := 0
	for i := 0; i < len(list); i++ {
		switch {
		case strings.HasPrefix(list[i:], `\,`):
			i++
		case list[i] == ',' && (depth == 0 || !nests):
			values = append(values, strings.TrimSpace(string(value)))
			value = nil
			continue
		}
		depth += nesting(list[i])
		value = append(value, list[i])
	}
	return append(values, strings.TrimSpace(string(value)))
}

func nesting(c byte) int {
	switch c {
	case '(', '[', '{':
		return 1
	case ')', ']', '}':
		return -1
	}
	return 0
}

func bracketsBalance(list string) bool {
	depth := 0
	for i := 0; i < len(list) && depth >= 0; i++ {
		depth += nesting(list[i])
	}
	return depth == 0
}

// checkUse catches a misspelt parameter, which would run the same command many times.
func checkUse(p parameter, all []parameter, commands [][]string, name string) error {
	used := false
	for _, command := range commands {
		for _, arg := range command {
			if strings.Contains(arg, "$"+p.placeholder()) {
				return fmt.Errorf("the command has $%s, which would become $%.20s; write %[1]s without the $", p.placeholder(), p.values[0])
			}
			used = used || strings.Contains(arg, p.placeholder())
		}
	}
	if used {
		return nil
	}
	if stray := strayPlaceholder(all, commands); stray != "" {
		return fmt.Errorf("--param %s is not used: the command has %s, but no %s; correct one of them", p.name, stray, p.placeholder())
	}
	if strings.Contains(name, p.placeholder()) {
		return nil // the same command under several names
	}
	return fmt.Errorf("--param %s is not used; write %s in the command where its value belongs", p.name, p.placeholder())
}

// strayPlaceholder returns something that looks like a placeholder and is none of the parameters', or "".
func strayPlaceholder(parameters []parameter, commands [][]string) string {
	for _, command := range commands {
		for _, match := range anyPlaceholder().FindAllStringSubmatch(strings.Join(command, " "), -1) {
			if !slices.ContainsFunc(parameters, func(p parameter) bool { return p.placeholder() == match[1] }) {
				return match[1]
			}
		}
	}
	return ""
}

func valuesOf(parameters []parameter, combination int) map[string]string {
	values := make(map[string]string, len(parameters))
	for _, p := range slices.Backward(parameters) {
		values[p.name] = p.values[combination%len(p.values)]
		combination /= len(p.values)
	}
	return values
}

// fill replaces placeholders in one pass, so that a value is never taken for one.
func fill(template string, values map[string]string) string {
	if len(values) == 0 || !strings.Contains(template, "{") {
		return template
	}
	parts := strings.Split(template, "{")
	var filled strings.Builder
	filled.WriteString(parts[0])
	for _, part := range parts[1:] {
		name, rest, closed := strings.Cut(part, "}")
		if value, known := values[name]; known && closed {
			filled.WriteString(value + rest)
		} else {
			filled.WriteString("{" + part)
		}
	}
	return filled.String()
}
