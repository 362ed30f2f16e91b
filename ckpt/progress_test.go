package ckpt

import "testing"

func TestParseProgress(t *testing.T) {
	for name, want := range map[string]progress{
		"epoch=1-step=4.ckpt":            newProgress(steps, 4),
		"epoch=1-step=4-v1.ckpt":         newProgress(steps, 4),
		"epoch=02-val_loss=0.31.ckpt":    newProgress(epochs, 2),
		"loss_step=0.5-Epoch_7.ckpt":     newProgress(epochs, 7),
		"global_step20":                  newProgress(steps, 20),
		"iter_0001000":                   newProgress(steps, 1000),
		"checkpoint-900":                 newProgress(steps, 900),
		"model_7.pt":                     newProgress(numbered, 0),
		"sleep5.pt":                      newProgress(numbered, 0),
		"step=99999999999999999999.ckpt": newProgress(numbered, 0),
		"last-v1.ckpt":                   0,
		"acc=0.93.ckpt":                  0,
	} {
		if got := parseProgress(name); got != want {
			t.Errorf("%s: got %d of unit %d", name, got.count(), got.unit())
		}
	}
}

// Sorting needs a total order, whatever the names.
func FuzzOrder(f *testing.F) {
	f.Add("epoch=1-step=4.ckpt", "a_007-v1.pt", "a_7.0.pt")
	f.Fuzz(func(t *testing.T, x, y, z string) {
		dir := newFolder(".")
		a, b, c := newCandidate(dir, x, 0), newCandidate(dir, y, 0), newCandidate(dir, z, 0)
		a.stepRead, b.stepRead, c.stepRead = true, true, true
		ab, bc, ac := byTime(&a, &b), byTime(&b, &c), byTime(&a, &c)
		if ab != -byTime(&b, &a) || (ab == 0) != (x == y) || ab < 0 && bc < 0 && ac >= 0 {
			t.Errorf("%q, %q and %q compare as %d, %d and %d", x, y, z, ab, bc, ac)
		}
	})
}
