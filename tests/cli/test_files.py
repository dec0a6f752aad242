"""The commands that watch a script leave the results of its real runs as they are."""

import pytest
from support import run, write

SCRIPT = """
    import os, pathlib, pickle, shutil, tempfile
    import numpy, torch, core
    from safetensors.torch import load_file, save_file

    shutil.rmtree("out/logs", ignore_errors=True) if os.environ.get("RANK", "0") == "0" else None
    os.makedirs("out/logs", exist_ok=True)
    with core.Runtime(seed=0) as rt:
        model = torch.nn.Linear(2, 2)
        model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
        for step in range(1, 5):
            rt.backward(model(torch.ones(1, 2)).mean() / 2)
            rt.optimizer_step(optimizer)
            rt.save(f"out/step{step}", {"model": model})
            if not rt.is_global_zero:
                continue
            shutil.rmtree(f"out/step{step - 1}", ignore_errors=step == 1 and not os.path.exists("out/step0"))
            weights = {"w": torch.full([2], float(step))}
            if os.path.exists("out/last.pt"):
                os.replace("out/last.pt", "out/previous.pt")
            torch.save(weights, "out/last.pt")
            shutil.copy("out/last.pt", "out/best.pt")
            with open("out/opened.pt", "wb") as file:
                torch.save(weights, file)
            with tempfile.NamedTemporaryFile(dir="out", delete=False) as draft:
                torch.save(obj=weights, f=draft)
            os.replace(draft.name, "out/atomic.pt")
            save_file(weights, "out/model.safetensors")
            found = [torch.load(f"out/{name}.pt") for name in ("last", "best", "opened", "atomic")]
            assert all(each["w"][0] == step for each in (*found, load_file("out/model.safetensors")))
            if os.path.exists("out/array.npy"):
                numpy.save("out/array.npy", [step])
                pathlib.Path("out/notes").write_text(str(step))
                assert (numpy.load("out/array.npy")[0], open("out/notes").read()) == (step, str(step))
                pathlib.Path("out/spare").unlink()
                os.remove("out/latest")
                os.symlink(f"step{step}", "out/latest")
"""
NAMES = "last.pt previous.pt best.pt opened.pt atomic.pt model.safetensors array.npy notes spare logs/old step0/data"
slow = pytest.mark.slow


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("has_files", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("command", ["plan --mesh replicate=2", "profile --devices 2", "verify --devices 2"])
def test_no_file_is_changed_and_no_weights_are_written(tmp_path, command, has_files):
    (out := tmp_path / "out").mkdir()
    for name in NAMES.split() if has_files else ():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    if has_files:
        (out / "latest").symlink_to("step0/data")
    before = contents(out)
    run("core", *command.split(), write(tmp_path / "train.py", SCRIPT), cwd=tmp_path)
    assert contents(out) == before
