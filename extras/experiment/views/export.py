"""Write one pruned model, load it again, and score it."""

from pathlib import Path

from diversevit import data

from .. import files
from ..inputs import datasets
from ..methods.replay import fold
from ..runs import devices, given, models, store
from ..runs.plan import Images
from ..runs.store import Results, Run, find_run, model_file
from ..settings.config import Config, Settings, choice_of
from ..terminal import some
from . import advice, look, table


def export(out: str, asked: Settings, path: Path, method: str, way: str) -> str:
    """The recommended model, or the named one, of the first seed or the asked one."""
    files.refuse_existing(path)
    results, config = look.read(out, asked)
    methods = [advice.method_named(results, method)] if method else []
    if not method and store.unfinished(results):
        lacking = some(table.title(results, x) for x in store.unfinished(results))
        how = "Repeat the command that trains, or name a finished one with --method"
        raise data.InputError(f"{lacking} has not finished in {out}. {how}")
    seed = config.seed
    if method and not find_run(results, seed, methods[0]):
        raise data.InputError(f"{out} has no {method} of seed {seed}: give --seed")
    seeds = [*config.each_seed]
    if not config.keep and "seeds" not in asked:  # they all advise
        seeds += store.seeds_of(results)
    results = look.narrowed(results, seeds, methods or store.methods_of(results))

    pictures, gone = images_at_hand(results, config, asked)
    choosing = choice_of(asked) or (config.keep and not method)
    if choosing and not pictures and look.needs_scoring(results, config):
        hint = ". Give --method too" if config.keep else ""
        raise data.InputError(f"No heads can be scored, since {gone}{hint}")
    look.rescore(results, config, pictures)

    way = way or ("chosen" if config.keep else "")
    unscored = config.keep and not pictures and way == "chosen"
    found = advice.recommended(results, seed, "all" if unscored else way)
    if not (found.usable or method):
        how = "To export one all the same, name it with --method"
        raise data.InputError(f"{found.doubts[0]} {how}")
    method, way = found.best[0], way or found.best[1]
    run = find_run(results, seed, method)
    row = {"keep": config.chosen} if unscored else run["rows"][way]

    write(path, config.folder, run, row, table.saw(results, way))
    try:
        model = models.load_for_tool(path, config)
        scores = f"It has no figure, since {gone}."
        if pictures:
            with devices.exact(config.device):
                own = given.own_row(model, pictures.of(config))
            figures = [f"{y} {own[x]:.1f}%" for x, y in table.columns(results).items()]
            scores = (
                f"The file scores {own['val']:.1f}% on validation images. "
                f"On test images: {', '.join(figures)}."
            )
    except BaseException:
        path.unlink()
        raise
    name = table.row_name(results, method, way)
    heads = some(row["keep"], 64, ",")
    lines = [f"Wrote {path}: {name}, of seed {seed}, with heads {heads}.", scores]
    anew = [text for text in results["warnings"] if text.startswith("Scored anew")]
    return "\n".join(lines + anew + found.doubts)


def images_at_hand(
    results: Results, config: Config, asked: Settings
) -> tuple[Images | None, str]:
    """The run's images, or why they are not there."""
    if "dataset" not in asked:
        if results["data"]["in_memory"]:
            return None, "its images were handed over in Python"
        if not datasets.at_hand(config.dataset, config.data):
            return None, "its images are gone"
    return look.load_images(results["runs"], config), ""


def write(path: Path, out: Path, run: Run, row: data.Row, saw: str) -> None:
    saved = store.read_checkpoint(model_file(out, run["seed"], run["method"]))
    data.head_numbers(row["keep"], saved["model"]["heads"])
    if "factors" in row:
        saved["unscaled"] = fold(saved["weights"], row)
    # Of the run's settings, only these are passed on.
    backbone = Path(saved["config"]["backbone"]).name
    saved["config"] = {"crop": saved["config"]["crop"], "backbone": backbone}
    store.write_checkpoint(path, pruned=saved | {"keep": row["keep"], "saw": saw})
