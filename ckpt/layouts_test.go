package ckpt_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/ckpt"
	"github.com/berth/berth/internal/testenv"
)

// Most of these folders were saved by the real frameworks; testdata/runs/make.py says how.
func TestSavedRuns(t *testing.T) {
	var expected map[string][]string
	must(t, json.Unmarshal(testenv.Must(os.ReadFile("testdata/runs/expected.json")), &expected))
	dir := t.TempDir()
	must(t, exec.Command("tar", "-xzf", "testdata/runs/runs.tar.gz", "--no-same-owner", "-C", dir).Run())
	for name, right := range expected {
		t.Chdir(filepath.Join(dir, name))
		for _, o := range []ckpt.Options{{}, {Verify: true}, {By: ckpt.ByStep}} {
			got := strings.Replace(answerOf(ckpt.Find(".", o)), "broken", "refused", 1)
			if !slices.Contains(right, got) {
				t.Errorf("%s, with %+v: got %q; want one of %q", name, o, got, right)
			}
		}
	}

	// A hole in the middle of a real shard, and a bit flipped in its data.
	t.Chdir(filepath.Join(dir, "dcp-shard-cut", "step-100"))
	shard := testenv.Must(os.ReadFile("__0_0.distcp"))
	shard[5000] ^= 1
	must(t, os.WriteFile("__0_0.distcp", shard, 0o666))
	if got := answerOf(ckpt.Find(".", ckpt.Options{})) + " " + answerOf(ckpt.Find(".", ckpt.Options{Verify: true})); got != ". broken" {
		t.Errorf("a flipped bit, without and with Verify: got %q", got)
	}
	clear(shard[8000:12000])
	must(t, os.WriteFile("__0_0.distcp", shard, 0o666))
	if got := answerOf(ckpt.Find(".", ckpt.Options{})); got != "broken" {
		t.Errorf("a hole: got %q", got)
	}
}

func TestPlainFiles(t *testing.T) {
	runCases(t, []searchCase{
		{name: "by name", tree: "r/model_100.pth 1 WEIGHTS; r/model_200.pth 2 WEIGHTS", want: "r/model_200.pth"},
		{name: "pth.tar", tree: "r/checkpoint.pth.tar 1 FULL", want: "r/checkpoint.pth.tar"},
		{name: "by content", tree: "r/foo.pt 1 FULL; r/bar.pt 2 FULL; r/baz.pt 3 PREDICTIONS", want: "r/bar.pt"},
		{name: "a counted model", tree: "r/resnet_9.pt 1 WEIGHTS; r/resnet_10.pt 2 WEIGHTS", want: "r/resnet_10.pt"},
		{name: "newer predictions", tree: "r/model_1.pt 1 WEIGHTS; r/predictions.pt 2 PREDICTIONS; r/preds_epoch_3.pt 3 PREDICTIONS; r/logits.pt 4 CUTZIP", want: "r/model_1.pt"},
		{name: "predictions in steps", tree: "r/model_1.pt 1 WEIGHTS; r/eval/step_{1,2}/predictions.pt 2 PREDICTIONS", want: "r/model_1.pt"},
		{name: "content beats the name", tree: "r/eval_run.pt 1 FULL", want: "r/eval_run.pt"},
		{name: "a link vouches", tree: "r/abc.pt 1 WEIGHTS; r/last.pt -> abc.pt", want: "r/abc.pt"},
		{name: "a cut one of any name", tree: "r/foo.pt 1 CUTZIP", want: "broken", skipped: "r/foo.pt:truncated"},

		{name: "pairs", tree: "r/model_{1,2}.pt 1 WEIGHTS; r/optimizer_{1,2}.pt 2 OPTIMIZER", want: "r/model_2.pt"},
		{name: "half a pair", tree: "r/model_{1,2}.pt 1 WEIGHTS; r/optimizer_1.pt 2 OPTIMIZER", want: "r/model_1.pt", warns: "passed over r/model_2.pt"},
		{name: "a cut pair", tree: "r/model_{1,2}.pt 1 WEIGHTS; r/optimizer_1.pt 2 OPTIMIZER; r/optimizer_2.pt 2 CUTZIP", want: "r/model_1.pt", skipped: "r/model_2.pt:incomplete"},
		{name: "ranks", tree: "r/ckpt_1_rank{0,1}.pt 1 FULL; r/ckpt_2_rank0.pt 2 FULL", want: "r/ckpt_1_rank1.pt", skipped: "r/ckpt_2_rank0.pt:incomplete"},
		{name: "a LoRA's rank", tree: "r/model_lora_rank_8.pt 1 FULL", want: "r/model_lora_rank_8.pt"},

		{name: "zeros", tree: "r/a.ckpt 1; r/b.ckpt 2 ZEROS; r/model.pt 3 ZEROS", want: "r/a.ckpt", skipped: "r/model.pt:corrupt r/b.ckpt:corrupt"},
		{name: "a few bytes", tree: "r/a.ckpt 1 abc", want: "broken", skipped: "r/a.ckpt:truncated"},
		{name: "a member's header", tree: "r/a.ckpt 1 FULL; r/b.ckpt 2 BADHEADER; r/c.ckpt 3 BADSTART", want: "r/a.ckpt", skipped: "r/c.ckpt:corrupt r/b.ckpt:corrupt"},
		{name: "a plain pickle", tree: "r/a.ckpt 1 PICKLE; r/b.ckpt 2 CUTPICKLE", want: "r/a.ckpt", skipped: "r/b.ckpt:truncated"},
		{name: "a checksum", tree: "r/a.ckpt 1 FULL; r/b.ckpt 2 BADDATA", verify: true, want: "r/a.ckpt", skipped: "r/b.ckpt:corrupt"},

		{name: "newer weights", tree: "r/last.pt 1 FULL; r/best/model.pt 2 WEIGHTS", want: "r/last.pt", warns: "passed over r/best/model.pt"},
		{name: "weights above the checkpoints", tree: "r/logs/v0/checkpoints/a.ckpt 1 FULL; r/final.pt 2 WEIGHTS", want: "r/logs/v0/checkpoints/a.ckpt", warns: "passed over"},
		{name: "another run's weights", tree: "r/a/last.pt 1 FULL; r/b/last.pt 2 WEIGHTS", want: "r/b/last.pt"},
		{name: "weights beside a broken one", tree: "r/last.pt 1 CUTZIP; r/best.pt 2 WEIGHTS", want: "r/best.pt", skipped: "r/last.pt:truncated"},
		{name: "weights by pattern", tree: "r/last.pt 1 FULL; r/best.pt 2 WEIGHTS", pattern: "best*", want: "r/best.pt"},
		{name: "NeMo's mark beside a file", tree: "r/step=1.ckpt 1; r/step=2.ckpt 2; r/step=2-unfinished 3 EMPTY", want: "r/step=1.ckpt", skipped: "r/step=2.ckpt:incomplete"},
	})
}

func TestFolderLayouts(t *testing.T) {
	accelerate := func(dir, time string) string {
		return "r/" + dir + "/model.safetensors " + time + " SAFETENSORS; r/" + dir + "/optimizer.bin " + time + " OPTIMIZER; r/" + dir + "/random_states_0.pkl " + time + " TORCH;"
	}
	trainer := func(step string) string {
		return "r/checkpoint-" + step + "/optimizer.pt 1 OPTIMIZER; r/checkpoint-" + step + "/trainer_state.json " + step + " {};"
	}
	dcp := func(dir, time string) string {
		return "r/" + dir + "/__0_0.distcp " + time + " WEIGHTS; r/" + dir + "/.metadata " + time + " METADATA;"
	}
	whole := trainer("1") + "r/checkpoint-1/model.safetensors 1 SAFETENSORS;"
	const megatron = "r/iter_000000{1,2}/mp_rank_0{0,1}/model_optim_rng.pt 1 FULL;"
	const orbax = "r/{1,2}/default/{_METADATA,manifest.ocdbt,d/abc} 1; r/1/_CHECKPOINT_METADATA 1 {\"commit_timestamp_nsecs\":1};"
	runCases(t, []searchCase{
		{name: "accelerate, any name", tree: accelerate("spring", "1") + accelerate("summer", "2"), want: "r/summer"},
		{name: "accelerate, no marker", tree: accelerate("a", "1") + "r/b/model.safetensors 2 SAFETENSORS; r/b/optimizer.bin 2 OPTIMIZER", want: "r/a", skipped: "r/b:incomplete"},
		{name: "accelerate, weights only so far", tree: accelerate("checkpoint_1", "1") + "r/checkpoint_2/model.safetensors 2 SAFETENSORS", want: "r/checkpoint_1", skipped: "r/checkpoint_2:incomplete"},
		{name: "accelerate, after its marker", tree: accelerate("a", "1") + accelerate("b", "2") + "r/a/custom_checkpoint_0.pkl 1 TORCH", want: "r/a", skipped: "r/b:incomplete"},
		{name: "accelerate, a gap", tree: accelerate("a", "1") + "r/a/random_states_2.pkl 1 TORCH", want: "broken", skipped: "r/a:incomplete"},
		{name: "accelerate, a second node", tree: "r/a/{model.safetensors,optimizer.bin,random_states_2.pkl,random_states_3.pkl}", want: "r/a"},
		{name: "accelerate, in the run's folder", tree: accelerate(".", "1") + accelerate("step_5", "2"), want: "r/step_5"},
		{name: "accelerate, a broken step below it", tree: accelerate(".", "3") + accelerate("step_5", "2") + "r/step_5/optimizer.bin 2 CUTZIP", want: "r"},
		{name: "diffusers", tree: "r/checkpoint-5/{unet/diffusion_pytorch_model.safetensors,optimizer.bin,random_states_0.pkl}; r/unet/diffusion_pytorch_model.safetensors 9", want: "r/checkpoint-5"},
		{name: "names borrowed from accelerate", tree: "r/s{1,2}/{model.bin,optimizer.bin}", want: "broken", skipped: "r/s2:incomplete r/s1:incomplete", picks: "r/s2"},

		{name: "Trainer, no weights", tree: trainer("1"), want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer, no optimizer", tree: whole + "r/checkpoint-2/model.safetensors 2 SAFETENSORS; r/checkpoint-2/trainer_state.json 2 {}", want: "r/checkpoint-1", skipped: "r/checkpoint-2:incomplete"},
		{name: "Trainer, notes in an older one", tree: whole + trainer("2") + "r/checkpoint-2/pytorch_model.bin 2 WEIGHTS; r/checkpoint-1/{README.md,eval_results.json}", want: "r/checkpoint-2"},
		{name: "Trainer, the final model", tree: whole + "r/{model.safetensors,config.json,training_args.bin,trainer_state.json} 9", want: "r/checkpoint-1"},
		{name: "Trainer, renamed", tree: "r/last-checkpoint/{model.safetensors,optimizer.pt,trainer_state.json}", want: "r/last-checkpoint"},
		{name: "Trainer, staging", tree: whole + "r/tmp-checkpoint-2/{model.safetensors,optimizer.pt,trainer_state.json} 2", want: "r/checkpoint-1", skipped: "r/tmp-checkpoint-2:incomplete"},
		{name: "Trainer, a marker of zeros", tree: whole + "r/checkpoint-1/trainer_state.json 1 ZEROS", want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer, an index without shards", tree: trainer("1") + `r/checkpoint-1/model.safetensors.index.json 1 {"weight_map":{"a":"a.safetensors","b":"b.safetensors"}}; r/checkpoint-1/a.safetensors`, want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer, shards without an index", tree: trainer("1") + "r/checkpoint-1/model-00001-of-00001.safetensors", want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer over FSDP", tree: trainer("1") + dcp("checkpoint-1/pytorch_model_fsdp_0", "1") + dcp("checkpoint-1/optimizer_0", "1"), want: "r/checkpoint-1"},
		{name: "Trainer over a cut FSDP", tree: trainer("1") + dcp("checkpoint-1/pytorch_model_fsdp_0", "1") + "r/checkpoint-1/optimizer_0/__0_0.distcp", want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer, DeepSpeed's states lost", tree: whole + "r/checkpoint-1/latest 1 global_step1", want: "broken", skipped: "r/checkpoint-1:incomplete"},

		{name: "PEFT", tree: "r/lora/{adapter_model.safetensors,adapter_config.json}", want: "r/lora"},
		{name: "PEFT, no configuration", tree: "r/lora/adapter_model.safetensors", want: "broken", skipped: "r/lora:incomplete"},
		{name: "PEFT, no weights", tree: "r/lora/adapter_config.json", want: "broken", skipped: "r/lora:incomplete"},
		{name: "PEFT under Trainer", tree: trainer("1") + "r/{.,checkpoint-1}/adapter_model.safetensors 9 SAFETENSORS; r/{.,checkpoint-1}/adapter_config.json 9 {}", want: "r/checkpoint-1", warns: "passed over r,"},

		{name: "parts", tree: "r/step_{1,2}/model.pt 1 WEIGHTS; r/step_{1,2}/optimizer.pt 2 OPTIMIZER", want: "r/step_2"},
		{name: "parts, one missing", tree: "r/step_{1,2}/model.pt 1 WEIGHTS; r/step_1/optimizer.pt 1 OPTIMIZER", want: "r/step_1", skipped: "r/step_2:incomplete"},
		{name: "parts, missing twice", tree: "r/step_{1,2,3}/model.pt 1 WEIGHTS; r/step_1/optimizer.pt 1 OPTIMIZER", want: "r/step_1", skipped: "r/step_2:incomplete", warns: "passed over r/step_3"},
		{name: "parts, a mark missing", tree: "r/epoch_{1,2}/{model.pt,optim.pt} 1 FULL; r/epoch_1/DONE 1 EMPTY", want: "r/epoch_1", skipped: "r/epoch_2:incomplete"},
		{name: "parts, after a restart from zero", tree: "r/step_9/{model.pt,optim.pt,ema.pt} 1 FULL; r/step_1/{model.pt,optim.pt} 2 FULL", want: "r/step_9", skipped: "r/step_1:incomplete"},
		{name: "parts of a model", tree: "r/step_{1,2}/{encoder.pt,decoder.pt} 1 WEIGHTS", want: "r/step_2"},
		{name: "parts, dropped for good", tree: "r/step_{1,2,3}/{model.pt,optim.pt} 1 FULL; r/step_1/ema.pt 1 WEIGHTS", want: "r/step_3"},
		{name: "parts with the step in their names", tree: "r/step_1/{model,optim}_1.pt 1 FULL; r/step_2/{model,optim}_2.pt 2 FULL", want: "r/step_2"},
		{name: "parts under any name", tree: dcp("100/{model,optim}", "1") + dcp("200/model", "2"), want: "r/100", skipped: "r/200:incomplete"},
		{name: "one file in a step", tree: "r/step_{1,2}/checkpoint.pt 1 FULL; r/step_{1,2}/config.json 1 {}", want: "r/step_2/checkpoint.pt"},
		{name: "one DCP in a step", tree: dcp("step_{1,2}/dcp", "1"), want: "r/step_2/dcp"},
		{name: "a run named after its epochs", tree: "r/lr1_epoch_10/{last.pt,best.pt} 1 FULL; r/lr1_epoch_10/last.pt 2 FULL", want: "r/lr1_epoch_10/last.pt"},
		{name: "runs named by job", tree: "r/100/{checkpoint.pt,done.txt} 1 FULL; r/101/checkpoint.pt 2 FULL", want: "r/101/checkpoint.pt"},
		{name: "a temporary name", tree: dcp("step_1", "1") + dcp("step_2.tmp", "2"), want: "r/step_1", skipped: "r/step_2.tmp:incomplete"},
		{name: "a link to a step", tree: dcp("step_1/{model,optim}", "1") + "r/last -> step_1; r/model -> step_1/model", want: "r/step_1"},

		{name: "DCP, every shard lost", tree: dcp("a", "1") + "r/b/.metadata 2 METADATA", want: "r/a", skipped: "r/b:incomplete"},
		{name: "DCP, a shard of zeros", tree: dcp("a", "1") + "r/a/__0_0.distcp 1 ZEROS", want: "broken", skipped: "r/a:incomplete"},
		{name: "DCP, metadata of zeros", tree: dcp("a", "1") + "r/a/.metadata 1 ZEROS", want: "broken", skipped: "r/a:incomplete"},
		{name: "DCP, an export of the weights", tree: dcp("step-{1,2}", "1") + "r/step-1/.metadata 1 METADATA:optim.state", want: "r/step-1", warns: "passed over r/step-2"},

		{name: "DeepSpeed, the last rank missing", tree: "r/latest 1 t; r/t/mp_rank_00_model_states.pt 1 STATES:3; r/t/bf16_zero_pp_rank_{0,1}_mp_rank_00_optim_states.pt", want: "broken", skipped: "r:incomplete"},
		{name: "DeepSpeed, all ranks", tree: "r/latest 1 \\ufefft\\r\\n; r/t/zero_pp_rank_{0,1}_mp_rank_00_{model,optim}_states.pt 1 STATES:2", want: "r"},
		{name: "DeepSpeed, an older tag is offered", tree: "r/latest 1 global_step2; r/global_step{1,2}/mp_rank_00_model_states.pt; r/global_step1/zero_pp_rank_0_mp_rank_00_optim_states.pt", want: "broken", skipped: "r:incomplete", picks: "r/global_step1"},

		{name: "Megatron", tree: megatron + "r/iter_0000003/mp_rank_00/model_optim_rng.pt 9 CUTZIP; r/latest_checkpointed_iteration.txt 2 2\\n", want: "r"},
		{name: "Megatron, a rank missing", tree: megatron + "r/iter_0000003/mp_rank_00/model_optim_rng.pt 1 FULL; r/latest_checkpointed_iteration.txt 2 3", want: "broken", skipped: "r:incomplete", picks: "r/iter_0000002"},
		{name: "Megatron, no tracker", tree: "r/iter_0000001/mp_rank_00/model_optim_rng.pt 1 FULL", want: "broken", skipped: "r/iter_0000001:incomplete"},
		{name: "Megatron over DCP", tree: dcp("iter_0000001", "1") + "r/latest_checkpointed_iteration.txt 2 1", want: "r"},
		{name: "verl", tree: "r/global_step_{1,2}/actor/{model,optim}_world_size_2_rank_{0,1}.pt 1 FULL; r/latest_checkpointed_iteration.txt 2 1", want: "r/global_step_1", skipped: "r/global_step_2:incomplete"},
		{name: "verl, a rank missing", tree: "r/global_step_1/actor/{model,optim}_world_size_2_rank_0.pt 1 FULL", want: "broken", skipped: "r/global_step_1:incomplete"},

		{name: "Orbax", tree: orbax + "r/2/_CHECKPOINT_METADATA 2 {\"commit_timestamp_nsecs\":2}; r/3.orbax-checkpoint-tmp-4/_CHECKPOINT_METADATA 3 {}", want: "r/2", skipped: "r/3.orbax-checkpoint-tmp-4:incomplete"},
		{name: "Orbax, not committed", tree: orbax + "r/2/_CHECKPOINT_METADATA 2 {\"commit_timestamp_nsecs\":null}", want: "r/1", skipped: "r/2:incomplete"},
		{name: "Orbax, a cut manifest", tree: orbax + `r/1/default/manifest.ocdbt 1 \x0c\xdb:*q\x00\x00\x00\x00\x00\x00\x00; r/2/_CHECKPOINT_METADATA 2 EMPTY`, want: "broken", skipped: "r/2:incomplete r/1:incomplete"},
		{name: "Orbax, before its marker", tree: "r/{9,10}/default/_METADATA", want: "r/10"},
	})
}

func TestUnknownLayouts(t *testing.T) {
	runCases(t, []searchCase{
		{name: "a first run", tree: "r/args.pkl 1 PICKLE; r/training_args.bin 1 TORCH; r/{model.py,model_config,a.pth}; r/events.out.tfevents.1 1 BINARY; r/venv/lib/site-packages/a.npy", want: "none"},
		{name: "safetensors", tree: "r/w_9.safetensors 1 SAFETENSORS; r/w_10.safetensors 2 SAFETENSORS", want: "unknown", picks: "r/w_10.safetensors"},
		{name: "only predictions", tree: "r/predictions.pt 1 PREDICTIONS", want: "unknown", picks: "r/predictions.pt"},
		{name: "a pretrained model", tree: "r/resnet50.pth 1 WEIGHTS", want: "unknown", picks: "r/resnet50.pth"},
		{name: "a downloaded model", tree: "r/pretrained/model.pt 1 WEIGHTS", want: "unknown", picks: "r/pretrained/model.pt"},
		{name: "save_pretrained", tree: "r/checkpoint-{9,10}/{config.json,model.safetensors}", want: "unknown", picks: "r/checkpoint-10"},
		{name: "any extension", tree: "r/{a1,a2}.dat 1 FULL", want: "unknown", picks: "r/a2.dat"},
		{name: "Flax", tree: "r/checkpoint_{9,10} 1 BINARY", want: "unknown", picks: "r/checkpoint_10"},
		{name: "TensorFlow", tree: "r/a-1.data-00000-of-00001 1 BINARY", want: "unknown"},
		{name: "folders", tree: "r/snap{1,2}/{a,b}/x.npz 1; r/snap3/a/x.npz 2", want: "unknown", picks: "r/snap2"},
		{name: "steps in a format of their own", tree: "r/step_{1,2}/data.blob 1 BINARY; r/step_3/data.blob 2 ZEROS", want: "unknown", picks: "r/step_2"},
		{name: "odd names", tree: "r/it[s]1.h5", want: "unknown", picks: "r/it[s]1.h5"},
		{name: "behind a link", tree: "scratch/a.npz; r/out -> ../scratch", want: "unknown", picks: "scratch/a.npz"},
		{name: "a pattern that matches nothing", tree: "r/a.npz; r/model.pt 1 FULL", pattern: "*.ckpt", want: "none"},
		{name: "a pattern, and an empty folder", tree: "r/s1/x; r/s2/", pattern: "s*", want: "r/s1", skipped: "r/s2:incomplete"},
	})
}
