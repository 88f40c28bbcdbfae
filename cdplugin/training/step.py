"""The training step that every host shares: from a batch to the algorithm's loss and gradients."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from cdplugin.algorithms.base import Algorithm, Batch, Outputs
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import seeded
from cdplugin.models.classifier import Classifier, tolerate_single_rows
from cdplugin.models.traced import traced
from cdplugin.runs.weights import TEST_LOGITS
from cdplugin.training.requirements import own_hook, use_of

Gather = Callable[[Tensor], Tensor]
_ONE_UPDATE = "around_step must call gradients(), and then update once, with a gradient for each of the parameters."
log = logging.getLogger(__name__)


class Step:
    """An algorithm joined to a model. A host runs the model, and optimises `own_parameters` along with its own.

    `count_features` runs the model on one row. It is called only if the algorithm may want features.
    `before_loss` is given each batch's logits and labels.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: Classifier,
        count_features: Callable[[], int],
        before_loss: Callable[[Tensor, Tensor], None] = lambda logits, y: None,
    ) -> None:
        self._algorithm, self._model, self._before_loss = algorithm, model, before_loss
        self._objective, build = own_hook(algorithm, "objective"), own_hook(algorithm, "build")
        self._mix, self._around = own_hook(algorithm, "mix_batch"), own_hook(algorithm, "around_step")
        test_logits, n_features = own_hook(algorithm, "test_logits"), None
        if self._mix and own_hook(algorithm, "views"):
            raise UserError(f"{type(algorithm).__name__} has both mix_batch and views, which do not go together.")
        if "features" in algorithm.requires or build or test_logits or own_hook(algorithm, "refit"):
            n_features = count_features()
        elif self._objective:
            with suppress(UserError):  # it may well use the logits alone
                n_features = count_features()
        self.has_features = bool(self._objective or test_logits) and n_features is not None
        self.own_parameters = _built(algorithm, lambda: build(n_features)) if build else []
        own = set(self.own_parameters)
        if idle := [name for name, p in algorithm.named_parameters() if p.requires_grad and p not in own]:
            log.warning("The algorithm's %s is not optimised: only what its build method makes is.", idle[0])
        self._final = _TestLogits(algorithm, test_logits) if test_logits else None
        if self._final:
            model.predict_through(self._final)

    def take(
        self,
        forward: Callable[[Any], Tensor],
        x: Any,
        batch: Batch,
        update: Callable[[Tensor, Outputs], None],
        n_views: int = 1,
        gather: Gather = lambda share: share,
    ) -> None:
        """`forward` runs the model on `x`, in which each row's views follow one another. Both are on its device.

        `update` is given the loss once, for the host's backward pass and step. `gather` turns this process's rows into
        the whole batch's.
        """

        def evaluate() -> tuple[Tensor, Outputs]:
            with self._mixing(x, batch) as mixed:
                out = self.outputs(partial(forward, mixed.x), n_views, gather)
            loss = self.loss(out, mixed.batch)
            with torch.no_grad():  # the training log scores what the method would predict
                return loss, Outputs(self._final(out.logits, out.features)) if self._final else out

        if self._around:
            self._go_around(self._around, evaluate, update)
        else:
            update(*evaluate())

    def for_model_file(self) -> dict[str, Tensor]:
        """What a model's file needs beside its weights."""
        return {TEST_LOGITS: traced(self._final, self._model.last_layer())} if self._final else {}

    def outputs(self, forward: Callable[[], Tensor], n_views: int, gather: Gather = lambda share: share) -> Outputs:
        if self.has_features:
            logits, features = self._model.with_features(forward)
            widths = [logits.shape[1], features.shape[1]]
            values = torch.cat([logits.float(), features.float()], dim=1)
        else:
            values = forward().float()
        by_view = [gather(values)] if n_views == 1 else gather(values.unflatten(0, (-1, n_views))).unbind(1)
        parts = [view.split(widths, dim=1) if self.has_features else (view, None) for view in by_view]
        return Outputs(parts[0][0], parts[0][1], tuple(Outputs(logits, features) for logits, features in parts[1:]))

    def loss(self, out: Outputs, batch: Batch) -> Tensor:
        self._before_loss(out.logits, batch.y if batch.y.ndim == 1 else batch.y.argmax(dim=1))
        if use := use_of(self._algorithm):
            batch = use.batch(batch)
        loss = self._objective(out, batch) if self._objective else self._algorithm.loss(out.logits, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError(
                f"The {'objective' if self._objective else 'loss'} of {type(self._algorithm).__name__} must return one "
                "tensor that holds a single number and has a gradient. Take the mean over rows, and do not detach it."
            )
        return loss

    @contextmanager
    def _mixing(self, x: Any, batch: Batch) -> Iterator[SimpleNamespace]:
        """Tokens cannot be blended, so for texts the batch is known only once the model has reached its last layer."""
        mixed = SimpleNamespace(x=x, batch=batch)

        def mix(values: Tensor) -> Tensor:
            assert self._mix is not None
            use = use_of(self._algorithm)
            match self._mix(values, use.batch(batch) if use else batch):
                case (Tensor() as new, Batch() as labels) if new.shape == values.shape and _are_labels(labels.y, new):
                    mixed.batch = labels
                    return new
            raise UserError(
                "mix_batch must return an x of the same shape, and a Batch whose y has a class or a row of "
                "probabilities for each row, as x, batch._replace(y=soft) does."
            )

        with ExitStack() as stack:
            if self._mix and isinstance(x, Tensor) and x.is_floating_point():
                mixed.x = mix(x)
            elif self._mix:
                stack.enter_context(self._model.last_layer().register_forward_pre_hook(lambda _, own: mix(own[0])))
            yield mixed

    def _go_around(
        self,
        hook: Callable[..., None],
        evaluate: Callable[[], tuple[Tensor, Outputs]],
        update: Callable[[Tensor, Outputs], None],
    ) -> None:
        """The host steps as it always does, on a stand-in that has the first loss's value and the chosen gradients."""
        parameters = [one for one in (*self._model.parameters(), *self.own_parameters) if one.requires_grad]
        seed, losses, reached, n_updates = int(torch.randint(2**31, ())), list[Any](), set[Tensor](), 0

        def gradients() -> list[Tensor]:
            with seeded(seed, parameters[0].device), torch.enable_grad():  # every pass has the same dropout
                losses.append(evaluate())
                found = dict(
                    zip(parameters, torch.autograd.grad(losses[-1][0], parameters, allow_unused=True), strict=True)
                )
            reached.update(one for one, gradient in found.items() if gradient is not None)
            return [
                torch.zeros_like(one) if gradient is None else gradient.to_dense() for one, gradient in found.items()
            ]

        def step(chosen: Sequence[Tensor]) -> None:
            nonlocal n_updates
            n_updates += 1
            if n_updates > 1 or not losses or [one.shape for one in chosen] != [one.shape for one in parameters]:
                raise UserError(_ONE_UPDATE)
            with torch.enable_grad():
                pairs = zip(parameters, chosen, strict=True)
                slopes = sum(((one - one.detach()) * own.detach()).sum() for one, own in pairs if one in reached)
                update(losses[0][0].detach() + slopes, losses[0][1])

        hook(parameters, gradients, step)
        if not n_updates:
            raise UserError(_ONE_UPDATE)


class _TestLogits(nn.Module):
    """The hook as a module that can be traced."""

    def __init__(self, algorithm: Algorithm, hook: Callable[[Outputs], Tensor]) -> None:
        super().__init__()
        self.algorithm, self._hook = algorithm, hook

    def train(self, mode: bool = True) -> Self:
        """The exporter calls this. An algorithm's modules keep their modes, and its `train` may well be its data."""
        return self

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        in_training = [module for module in self.algorithm.modules() if module.training]
        for module in in_training:
            module.training = False
        final = self._hook(Outputs(logits, features))
        for module in in_training:
            module.training = True
        if not torch.jit.is_tracing() and not (isinstance(final, Tensor) and final.shape == logits.shape):
            raise UserError("test_logits must return a tensor of rows × classes, as out.logits is.")
        return final


def _are_labels(y: Tensor, x: Tensor) -> bool:
    return isinstance(y, Tensor) and y.ndim == 1 + y.is_floating_point() and len(y) == len(x)


def _built(algorithm: Algorithm, build: Callable[[], object]) -> list[nn.Parameter]:
    """The parameters that `build` adds to the algorithm."""
    before, names_before = set(algorithm.parameters()), set(vars(algorithm))
    returned = build()
    own = [parameter for parameter in algorithm.parameters() if parameter not in before]
    if returned is not None and not own:
        raise UserError("build must assign its modules to self, so that they are saved with the run.")
    for name in vars(algorithm).keys() - names_before:
        modules = [leaf for leaf in tree_leaves(vars(algorithm)[name]) if isinstance(leaf, nn.Module)]
        if not set(nn.ModuleList(modules).parameters()) <= {*before, *own}:
            raise UserError(f"build must make {name} an nn.ModuleList or nn.ModuleDict, or it would never train.")
    tolerate_single_rows(algorithm)
    return own
