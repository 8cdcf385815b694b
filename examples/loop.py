"""The training loop that the examples share: DDP, exact validation, and checkpoints that resume in mid-epoch."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from app import console, is_first, run_folder
from hydra.utils import instantiate
from omegaconf import DictConfig
from rich.progress import MofNCompleteColumn, Progress
from tensordict import TensorDict
from torch import Tensor, nn

import datapipe as dp

Measure = Callable[[nn.Module, TensorDict], dict[str, Tensor]]
"""Gives one number a sample under "loss", and under any other name that validation should report."""


def fit(
    cfg: DictConfig, build: Callable[[], nn.Module], datasets: Mapping[str, dp.Dataset], measure: Measure
) -> dict[str, Any]:
    """Train on `datasets["train"]` and validate on `datasets["val"]`.

    Returns the checkpoint, in which "losses" has an entry a step and "validation" one an epoch.
    """
    out, path, mask_key = console(), run_folder(cfg) / "checkpoint.pt", cfg.loader.mask_key
    torch.manual_seed(cfg.loader.seed)
    device = datasets["train"].device or torch.device("cpu")
    model = build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), cfg.learning_rate)
    train = _loader(cfg, datasets["train"])
    val = _loader(cfg, datasets["val"], shuffle=False, drop_last=False, steps_per_epoch=None)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": train}
    losses, history = [], []
    if cfg.resume and path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        losses, history = saved["losses"], saved["validation"]
        out.print(f"Resuming {path} after step {len(losses)}")
        for epoch, scores in enumerate(history):
            out.print(_summary(epoch, scores))
        if train.epoch >= cfg.epochs:
            out.print(f"This run is finished. Pass epochs={2 * train.epoch} to go on, or resume=false to start again.")
            return saved

    def checkpoint() -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in parts.items()} | {"losses": losses, "validation": history}
        if is_first():
            _save(state, path)
        return state

    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    stop = len(losses) + (cfg.max_steps or math.inf)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with train, val, Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as progress:
        total = cfg.epochs * len(train)
        bar = progress.add_task("training", total=total, completed=len(losses))
        for epoch in range(train.epoch, cfg.epochs):
            train.set_epoch(epoch)
            for batch in train:
                optimizer.param_groups[0]["lr"] = cfg.learning_rate * (1 + math.cos(math.pi * len(losses) / total)) / 2
                losses.append(_step(optimizer, measure(parallel, batch)["loss"][batch[mask_key]], train.world_size))
                progress.update(bar, advance=1, description=f"epoch {epoch + 1}, loss {losses[-1]:<9.3g}")
                # A checkpoint after an epoch's last step would resume past its validation, so that one comes below.
                if train.epoch == epoch and (len(losses) % cfg.checkpoint_every == 0 or len(losses) >= stop):
                    state = checkpoint()
                    if len(losses) >= stop:
                        break
            else:
                history.append(validate(model, val, measure, mask_key))
                out.print(_summary(epoch, history[-1]))
                state = checkpoint()
            if len(losses) >= stop:
                break
    out.print(f"Saved {path} after step {len(losses)}")
    return state


def _loader(cfg: DictConfig, dataset: dp.Dataset, **changes: Any) -> dp.DataLoader:
    """The configured batch size is that of all ranks together, so a step is the same on any number of them."""
    ranks, size = dist.get_world_size() if dist.is_initialized() else 1, cfg.loader.batch_size
    if size % ranks:
        raise dp.DataError(f"loader.batch_size is {size}, which {ranks} ranks can't share. Use a multiple of {ranks}.")
    return instantiate(cfg.loader, dataset=dataset, batch_size=size // ranks, **changes)


def _summed(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def _step(optimizer: torch.optim.Optimizer, losses: Tensor, ranks: int) -> float:
    """Descend on the mean loss of the real samples of all ranks, and return it."""
    loss = losses.sum()
    total, count = _summed(torch.stack([loss.detach(), loss.new_tensor(len(losses))])).tolist()
    if not math.isfinite(total):
        raise dp.DataError(f"The loss is {total}. Look for NaN in the data, or lower learning_rate.")
    optimizer.zero_grad()
    (loss * ranks / count).backward()  # DDP averages over ranks, which may hold unequal numbers of real samples.
    optimizer.step()
    return total / count


@torch.no_grad()
def validate(model: nn.Module, loader: dp.DataLoader, measure: Measure, mask_key: str) -> dict[str, float]:
    """The mean of each measure, in which every sample counts once however many ranks there are."""
    model.eval()
    loader.set_epoch(0)  # The same random subsamples every time.
    sums = torch.zeros(())
    for batch in loader:
        scores = measure(model, batch)
        sums = sums + torch.stack(list(scores.values()))[:, batch[mask_key]].double().sum(1)
    model.train()
    return dict(zip(scores, (_summed(sums) / len(loader.dataset)).tolist(), strict=True))


def _summary(epoch: int, scores: Mapping[str, float]) -> str:
    return f"epoch {epoch + 1:>3}  validation loss {scores['loss']:.4g}"


def _save(state: Mapping[str, Any], path: Path) -> None:
    """Killed at any moment, this leaves the old checkpoint or the new one."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
