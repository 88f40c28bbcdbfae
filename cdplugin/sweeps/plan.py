"""From a sweep file to its runs, all checked before any starts."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from cdplugin.core.errors import UserError, listing
from cdplugin.data.text_files import TextFile
from cdplugin.runs.flags import SGD_FLAGS, arguments_of
from cdplugin.sweeps import search
from cdplugin.sweeps.jobs import Flags, Job, JobMaker, config_of
from cdplugin.sweeps.kept_defaults import KeptDefaults
from cdplugin.sweeps.stored_runs import read_manifest
from cdplugin.sweeps.sweep_file import SweepFile, find_sweep


class Plan:
    """The runs that a sweep asks for. `overrides` are flags for every run, and the next three replace the file's."""

    def __init__(
        self,
        source: str,
        overrides: Flags,
        seeds: list[int] | None = None,
        algorithms: list[str] | None = None,
        n_draws: int | None = None,
        out: Path | None = None,
    ) -> None:
        path = find_sweep(source)
        self.folder, self.overrides = out or Path("runs") / path.stem, overrides
        self.manifest = read_manifest(self.folder)
        self.searches: list[list[list[Job]]] = []  # for each searched method, for each draw, a job for each seed
        self.notes: list[str] = []
        self._kept, maker, jobs = KeptDefaults(self.manifest["defaults"]), JobMaker(self.folder), list[Job]()
        try:
            self.file = SweepFile.read(path)
            n_draws = n_draws or self.file.search
            for entry in self.file.entries(algorithms, overrides):
                fixed, _ = search.values_and_ranges(entry, is_search=n_draws is not None)
                apart = tuple(name for name in fixed if name.startswith(("algorithm_kwargs.", "model_kwargs.")))
                for draws in self._methods(entry, n_draws):
                    by_draw = [[{**one, "seed": seed} for seed in seeds or self.file.seeds] for one in draws]
                    method = [[maker.job(flags, apart) for flags in one] for one in by_draw]
                    has_a_winner = n_draws is not None and not _has_own_labels(draws[0])
                    self.searches += [method] if has_a_winner else []
                    jobs += [job for on_seeds in method for job in (on_seeds[:1] if has_a_winner else on_seeds)]
            if not jobs:
                raise UserError("No algorithm applies to any dataset, so there is nothing to run.")
        except UserError as error:
            raise UserError(f"In the sweep {source}: {error}") from None
        most_apart = {job.name: job for job in sorted(jobs, key=lambda job: len(job.apart))}
        self.jobs = list({job.name: most_apart[job.name] for job in jobs}.values())  # those that are sure to run
        typed = {"seeds": seeds, "algorithms": algorithms, "search": n_draws if n_draws != self.file.search else None}
        arguments = arguments_of({**overrides, **{name: value for name, value in typed.items() if value}})
        self.source = {"file": path.name, "text": "".join(TextFile(path).lines()), "arguments": arguments}
        if self._kept.former:
            self.notes.append(
                f"The sweep in {self.folder} began under other defaults, and keeps them: "
                f"{listing(sorted(self._kept.former))}. For the current ones, choose another --out."
            )
        self.notes = list(dict.fromkeys(self.notes))

    def _methods(self, entry: Flags, n_draws: int | None) -> Iterator[list[Flags]]:
        """For each point of an entry's grid, the settings to try: its own, and in a search the further draws."""
        grid, ranges = search.values_and_ranges(entry, is_search=n_draws is not None)
        for name in (setting.rpartition(".")[2] for setting in ranges):
            self.notes.append(f"The first draw keeps the default {name}, even if that is outside its range.")
        for values in product(*grid.values()):
            asked = self._for_its_solver(search.with_settings({}, dict(zip(grid, values, strict=True))), ranges)
            flags = self._kept.applied_to(asked)
            if (config := config_of(flags)).repaired:  # which has no settings to search
                yield [flags]
                continue
            if config.solver == "exact":  # the ranges depend on it, and a printed command shows it
                flags["solver"] = "exact"
            yield [flags] if n_draws is None else self._draws(flags, asked, ranges, n_draws)

    def _draws(self, flags: Flags, asked: Flags, given: search.Ranges, n_draws: int) -> list[Flags]:
        space = search.search_space(flags, asked, self._kept.ranges_for(asked, search.own_ranges(flags)), given)
        name = flags["algorithm"]
        if idle := search.options_without_a_range(flags, space):
            self.notes.append(f"The search keeps {listing(idle)} of {name} at the default. See search_space.")
        if _has_own_labels(flags):
            if flags.get("solver") == "exact" and list(space) == ["weight_decay"] and not given:
                self.notes.append(f"With a number of labels, {name} has each run choose its own L2 strength.")
                return [flags]
            self.notes.append(f"With a number of labels, each seed of {name} runs every draw, and chooses.")
        draws = search.draws(flags, space, n_draws)
        if len(draws) < n_draws:
            self.notes.append(f"{name} gets {len(draws)} of {n_draws} draws, since it has no more settings.")
        return draws

    def _for_its_solver(self, flags: Flags, ranges: search.Ranges) -> Flags:
        """A run chooses its own solver. A sweep only shares out flags that were given to methods of both kinds."""
        for_sgd = [name for name in SGD_FLAGS if name in search.with_settings(flags, dict.fromkeys(ranges))]
        if flags.get("solver", "exact") != "exact" or not (for_sgd or "solver" in flags):
            return flags
        plain = {name: value for name, value in flags.items() if name not in (*SGD_FLAGS, "solver")}
        if config_of(plain).solver != "exact":
            if "solver" in flags:
                self.notes.append(f"{flags['algorithm']} trains by SGD, since --solver exact cannot fit it here.")
            return {name: value for name, value in flags.items() if name != "solver"}
        if "solver" in flags:
            self.notes += [f"{name} applies only to the runs that train by SGD." for name in for_sgd]
            return plain | {"solver": "exact"}
        self.notes.append(f"With {listing(for_sgd)}, linear heads train by SGD. Or add --solver exact.")
        return {**flags, "solver": "sgd"}  # a search's first draw may have none of these flags


def _has_own_labels(flags: Flags) -> bool:
    """Each seed draws its own few labels. What another seed's labels chose is more than it may know."""
    return str(flags.get("attribute_labels")).isdecimal()
