package project

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// TestCodeIsPlain holds the rules of CONTRIBUTING.md for which golangci-lint has no check.
func TestCodeIsPlain(t *testing.T) {
	root := testenv.Root(t)
	files := token.NewFileSet()
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if fault := faultIn(node); fault != "" {
				place := strings.TrimPrefix(files.Position(node.Pos()).String(), root+"/")
				t.Errorf("%s: %s", place, fault)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

// faultIn returns the rule that node breaks, or "".
func faultIn(node ast.Node) string {
	const hidden = "a statement is hidden in a header; give it a line of its own"
	switch n := node.(type) {
	case *ast.IfStmt:
		if hidesStatement(n.Init) {
			return hidden
		}
	case *ast.SwitchStmt:
		if hidesStatement(n.Init) {
			return hidden
		}
	case *ast.BinaryExpr:
		if n.Op == token.LOR && (isAnd(n.X) || isAnd(n.Y)) {
			return "&& and || are mixed without parentheses; name a part of the condition"
		}
	case *ast.AssignStmt:
		if len(n.Rhs) > 1 && hasCall(n.Rhs) {
			return "several statements share a line; assign one value a line"
		}
	}
	return ""
}

// hidesStatement reports whether a header does more than get a value for its condition.
func hidesStatement(init ast.Stmt) bool {
	if init == nil {
		return false
	}
	assignment, ok := init.(*ast.AssignStmt)
	return !ok || (assignment.Tok != token.DEFINE && assignment.Tok != token.ASSIGN)
}

func isAnd(e ast.Expr) bool {
	binary, ok := e.(*ast.BinaryExpr)
	return ok && binary.Op == token.LAND
}

func hasCall(values []ast.Expr) bool {
	for _, value := range values {
		if _, ok := value.(*ast.CallExpr); ok {
			return true
		}
	}
	return false
}
