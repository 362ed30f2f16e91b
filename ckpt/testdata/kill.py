"""Kills real training runs while they save, and resumes each from berth's answer.

Usage: kill.py BERTH FOLDER ROUNDS

Importing the frameworks takes seconds, so this process does it once and forks the runs.
A run saves after every step and reports to a pipe. It dies inside its second save, in one
of three ways: by SIGALRM after a random part of the time that its first save took, by
SIGKILL at a random file operation, or by SIGXFSZ at a random byte of a file.

The next run must load the answer, be at least as far on as the last save that finished,
and have exactly the weights and optimizer state of an unbroken run at that step.
"""

import contextlib
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import lightning
import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import Trainer, TrainingArguments

STEPS = 10_000
RATE = 2.0**-6


class Model(torch.nn.Module):
    """Its gradient is always 1, so the state after any step is known."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, x, labels=None):
        return {"loss": sum(p.sum() for p in self.parameters() if p.requires_grad)}


def new_optimizer(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    for p in trained:
        torch.nn.init.zeros_(p)
    return torch.optim.Adam(trained, lr=RATE)


class Run:
    """The child's side: it checks the state that it resumed, and dies in its second save."""

    def __init__(self, pipe, rng):
        self.pipe, self.rng = pipe, rng
        self.first_save = None
        self.operations = 0
        self.fatal_operation = None
        sys.addaudithook(self.audit)

    def audit(self, event, _):
        if event in ("open", "os.rename", "os.mkdir", "os.remove"):
            self.operations += 1
            if self.operations == self.fatal_operation:
                os.kill(os.getpid(), signal.SIGKILL)

    def resumed(self, step, optimizer):
        for p in optimizer.param_groups[0]["params"]:
            assert int(optimizer.state[p].get("step", 0)) == step, "the optimizer is of another step"
            assert torch.allclose(p, torch.full_like(p, -RATE * step), atol=RATE / 4), "the weights are of another step"
        os.write(self.pipe, b"resumed %d\n" % step)

    @contextlib.contextmanager
    def saving(self, step):
        if self.first_save:
            self.arm(*self.first_save)
        start, self.operations = time.perf_counter(), 0
        yield
        os.write(self.pipe, b"saved %d\n" % step)
        if self.first_save:
            os.kill(os.getpid(), signal.SIGKILL)
        self.first_save = time.perf_counter() - start, self.operations

    def arm(self, seconds, operations):
        way = self.rng.randrange(3)
        if way == 0:
            signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-6, seconds))
        elif way == 1:
            self.fatal_operation = self.rng.randint(1, max(1, operations))
        else:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.rng.randrange(40_000),) * 2)


def with_lightning(run, root, resume):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()
            self.optimizer = new_optimizer(self.model)

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return self.optimizer

        def on_train_start(self):
            run.resumed(self.global_step, self.optimizer)

    class Save(lightning.pytorch.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, trainer, *args):
            with run.saving(trainer.global_step):
                super().on_train_batch_end(trainer, *args)
                trainer.save_checkpoint(root / "best.ckpt", weights_only=True)

    trainer = lightning.Trainer(
        max_steps=STEPS, callbacks=[Save(root, every_n_train_steps=1, save_last=True)], accelerator="cpu",
        logger=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(STEPS)), ckpt_path=resume)


def with_trainer(run, root, resume, adapt=lambda model: model):
    class Saving(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            with run.saving(self.state.global_step):
                super()._save_checkpoint(*args, **kwargs)

    class Check(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            run.resumed(state.global_step, optimizer)

    model = adapt(Model())
    optimizer = new_optimizer(model)
    args = TrainingArguments(
        str(root), max_steps=STEPS, save_steps=1, save_total_limit=3, lr_scheduler_type="constant", max_grad_norm=0,
        use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False, ignore_data_skip=True,
    )  # fmt: skip
    data = [{"x": 1.0}] * 64
    trainer = Saving(model, args, train_dataset=data, optimizers=(optimizer, None), callbacks=[Check()])
    trainer.train(resume_from_checkpoint=resume)


def with_peft(run, root, resume):
    with_trainer(run, root, resume, lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["layer"])))


def train(run, model, optimizer, start, save):
    run.resumed(start, optimizer)
    for step in range(start + 1, STEPS):
        optimizer.zero_grad()
        model(None)["loss"].backward()
        optimizer.step()
        with run.saving(step):
            save(step)


class Counter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def with_accelerate(run, root, resume):
    accelerator, model, counter = Accelerator(cpu=True), Model(), Counter()
    optimizer = new_optimizer(model)
    accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(counter)  # saved after the random states
    if resume:
        accelerator.load_state(resume)

    def save(step):
        counter.step = step
        accelerator.save_state(root / f"at-{step}")

    train(run, model, optimizer, counter.step, save)


def with_dcp(run, root, resume):
    model, start = Model(), 0
    optimizer = new_optimizer(model)
    if resume:
        weights, state = get_state_dict(model, optimizer)
        dcp.load(weights, checkpoint_id=f"{resume}/model", no_dist=True)
        dcp.load(state, checkpoint_id=f"{resume}/optim", no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        start = int(resume.rpartition("_")[2])

    def save(step):
        for name, part in zip(("model", "optim"), get_state_dict(model, optimizer), strict=True):
            writer = dcp.FileSystemWriter(root / f"step_{step}" / name, thread_count=2, sync_files=False)
            dcp.save(part, storage_writer=writer, no_dist=True)

    train(run, model, optimizer, start, save)


def run_once(framework, root, resume, seed):
    """Returns the steps that a forked run reported, by event."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            framework(Run(writer, random.Random(seed)), root, resume)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as lines:
        events = {event: int(step) for event, step in map(str.split, lines)}
    assert os.WIFSIGNALED(os.waitpid(pid, 0)[1]), f"{framework.__name__} could not resume from {resume}"
    return events


def main():
    berth, folder, rounds = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    new_optimizer(Model())  # the first one imports much
    for framework in (with_lightning, with_trainer, with_peft, with_accelerate, with_dcp):
        root = folder / framework.__name__
        saved = skips = 0
        for seed in range(rounds + 1):
            command = [berth, "ckpt", "last", root, "--or", ""]
            answer = subprocess.run(command, capture_output=True, text=True, check=False)
            assert answer.returncode == 0, answer.stderr
            skips += "skipped" in answer.stderr
            events = run_once(framework, root, answer.stdout.strip() or None, seed)
            assert events["resumed"] >= saved, f"step {saved} was saved, but: {answer.stdout}{answer.stderr}"
            saved = events["saved"]
        print(f"{framework.__name__}: resumed {rounds} times, {skips} of them past an unfinished save", flush=True)


if __name__ == "__main__":
    # Lightning moves its draft from there, which across file systems is a copy that can be cut.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as drafts:
        tempfile.tempdir = drafts
        main()
