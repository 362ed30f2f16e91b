// Package headertest holds a Go package's view of a C library against NVIDIA's
// headers, by compiling assertions about them.
package headertest

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// A Binding is all that the package in the current directory assumes.
type Binding struct {
	Preamble  string            // C that includes the header
	Result    string            // the result type of every function
	Functions map[string]string // each symbol's parameter types
	Constants map[string]uint64
	Structs   []Struct
}

// A Struct pairs a Go struct with a C one, field by field.
type Struct struct {
	Go     reflect.Type
	C      string
	Fields string // C's names, separated by spaces
}

// Check fails the test unless the header agrees with b, and every call of a
// method named "call" in the package's source agrees with b.Functions.
func (b Binding) Check(t *testing.T) {
	b.checkCalls(t)
	includes, _ := filepath.Glob(filepath.Join(testenv.CUDASim(t), "../nvidia-*/targets/*/include"))
	testenv.Need(t, len(includes) > 0, "NVIDIA's headers are not installed")

	var c strings.Builder
	assert := func(format string, args ...any) {
		condition := fmt.Sprintf(format, args...)
		fmt.Fprintf(&c, "_Static_assert(%s, %q);\n", condition, condition)
	}
	fmt.Fprintf(&c, "#include <stddef.h>\n%s\n", b.Preamble)
	for symbol, parameters := range b.Functions {
		// Without its macro, the name of an obsolete symbol is undeclared.
		fmt.Fprintf(&c, "#undef %s\n", symbol)
		assert("__builtin_types_compatible_p(__typeof__(%s), %s(%s))", symbol, b.Result, parameters)
	}
	for name, value := range b.Constants {
		assert("(unsigned long long)(%s) == %dull", name, value)
	}
	for _, s := range b.Structs {
		assert("sizeof(%s) == %d", s.C, s.Go.Size())
		for i, name := range strings.Fields(s.Fields) {
			f := s.Go.Field(i)
			assert("offsetof(%s, %s) == %d && sizeof(((%[1]s *)0)->%[2]s) == %[4]d", s.C, name, f.Offset, f.Type.Size())
		}
	}
	cc := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-w", "-I", includes[len(includes)-1], "-xc", "-")
	cc.Stdin = strings.NewReader(c.String())
	if out, err := cc.CombinedOutput(); err != nil {
		t.Errorf("the header disagrees: %v\n%s", err, out)
	}
}

func (b Binding) checkCalls(t *testing.T) {
	files, _ := filepath.Glob("*.go")
	calls := 0
	for _, name := range files {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok || !strings.HasSuffix(types.ExprString(call.Fun), ".call") {
				continue
			}
			if literal, ok := call.Args[0].(*ast.BasicLit); ok {
				symbol, _ := strconv.Unquote(literal.Value)
				b.checkCall(t, symbol, call.Args[1:])
				calls++
			}
		}
	}
	if calls == 0 {
		t.Error("found no call to check")
	}
}

func (b Binding) checkCall(t *testing.T, symbol string, args []ast.Expr) {
	list, ok := b.Functions[symbol]
	if !ok {
		t.Errorf("%s is called and its signature is not checked", symbol)
		return
	}
	parameters := strings.Split(list, ",")
	if list == "void" {
		parameters = nil
	}
	if len(args) != len(parameters) {
		t.Errorf("%s takes (%s) and is given %d arguments", symbol, list, len(args))
		return
	}
	for i, arg := range args {
		given := strings.Contains(types.ExprString(arg), "unsafe.Pointer")
		wanted := strings.Contains(parameters[i], "*")
		// A void pointer may also be an address that C gave out.
		if given != wanted && (given || parameters[i] != "void *") {
			t.Errorf("%s takes %s and is given %s", symbol, parameters[i], types.ExprString(arg))
		}
	}
}
