from pathlib import Path
from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.output import heavy_imports, print_json, print_table, quiet_libraries, require_writable
lazy from wq.evaluate.plots import save_heatmap
lazy from wq.recipe import Options, load_recipe


def command(
    source: shared.Source,
    bits: Annotated[list[int] | None, Option(min=2, max=8, help="Default: 3, 4 and 8. Can be repeated.")] = None,
    group_size: Annotated[list[int] | None, Option(help="Default: 32 and 128. Can be repeated.")] = None,
    protect_ratio: Annotated[list[float] | None, Option(min=0, max=1, help="Share kept exact. Default: 0.")] = None,
    heatmap: Annotated[Path | None, Option(metavar="FILE", help="A .png or .svg of the output errors.")] = None,
    calibration: shared.Calibration = None,
    samples: shared.Samples = None,
    seq_len: shared.SeqLen = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    json: shared.Json = False,
) -> None:
    """Show each layer's error by bits, group size and protected channels, without writing a model.

    \b
    wq sim smollm2 --bits 3 --bits 4 --protect-ratio 0 --protect-ratio 0.05 --samples 16 --heatmap layers.png
    """
    require_writable(heatmap, (".png", ".svg"))
    flags = {"calibration": calibration, "samples": samples, "seq_len": seq_len, "revision": revision}
    recipe = load_recipe(source, "sim", flags)
    with quiet_libraries():
        with heavy_imports():
            from wq.evaluate.what_if import simulate

        options = Options(trust_remote_code=trust_remote_code, device=device, threads=threads)
        result = simulate(recipe, options, bits or [3, 4, 8], group_size or [32, 128], protect_ratio or [0])
        if heatmap:
            save_heatmap(result["layers"], heatmap)
    if json:
        print_json(result)
        return
    header = ("layer", "bits", "group", "protected", "weight MSE", "output error", "bits per weight")
    print_table(
        header,
        [[f"{value:.4g}" if isinstance(value, float) else value for value in row.values()] for row in result["layers"]],
    )
