"""What two of a checkout's benchmarks need on current libraries, beyond core/patches.py. No file is changed."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from cdplugin.core.errors import UserError, import_extra
from cdplugin.core.patches import import_offline

_MOLECULES = ("ogbg_molpcba", "ogbg_molpcba_pyg")  # the folders in which OGB looks


def repair_for(dataset: str, options: Mapping[str, Any], is_unlabelled: bool) -> None:
    if dataset == "globalwheat":  # its model imports a function that torchvision no longer has
        modules: dict[str, Any] = sys.modules
        modules["torchvision.models.utils"] = SimpleNamespace(
            load_state_dict_from_url=torch.hub.load_state_dict_from_url
        )
    elif dataset == "ogb-molpcba":
        _repair_molecules(
            f"wilds.datasets.{'unlabeled.' * is_unlabelled}ogbmolpcba{'_unlabeled' * is_unlabelled}_dataset"
        )
        root = Path(options.get("root_dir", "data"))
        # OGB would go to its server whatever --download says.
        if not options.get("download") and not any((root / name / "raw").is_dir() for name in _MOLECULES):
            raise UserError(f"The ogb-molpcba dataset is not in {root / _MOLECULES[0]}. Add --download.")


def _repair_molecules(module: str) -> None:
    import_extra("torch_geometric", "graphs", "ogb-molpcba")
    import_offline("ogb")
    data, storage = (import_module(f"torch_geometric.data.{name}") for name in ("data", "storage"))
    # OGB caches its graphs in these plain containers, which torch.load refuses.
    torch.serialization.add_safe_globals([data.Data, data.DataEdgeAttr, data.DataTensorAttr, storage.GlobalStorage])
    # A Collater now wants the dataset too, which it reads only if that is stored on disk.
    vars(import_module(module))["PyGCollater"] = partial(
        import_module("torch_geometric.loader.dataloader").Collater, []
    )
