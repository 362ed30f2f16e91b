"""A DataLoader forks inside a claim, and Lightning resumes from last_checkpoint."""

import tempfile
import warnings

import berth
import lightning
import torch
from machine import ledger


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        claim.release()  # in a worker, where it must do nothing
        return torch.full((2,), float(berth.cores() > 0))


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def on_train_start(self):
        starts.append(self.global_step)

    def training_step(self, batch):
        return self.layer(batch).pow(2).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


warnings.simplefilter("ignore")
starts = []
with berth.claim("8GiB") as claim, tempfile.TemporaryDirectory() as root:
    for epochs in (1, 2):
        rows = torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=2, multiprocessing_context="fork")
        trainer = lightning.Trainer(default_root_dir=root, max_epochs=epochs, accelerator="cpu", enable_progress_bar=False)
        trainer.fit(Line(), rows, ckpt_path=berth.last_checkpoint(root))
        assert ledger() == [("running", 8)]
assert starts == [0, 2] and ledger() == []
