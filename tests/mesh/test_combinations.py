"""The axes, `recompute` and `offload` combine with each other, and with the rest of the runtime."""

from copy import deepcopy

import pytest
import torch
from support import Ranks, assert_same, on, told
from transformer import (
    MIXTURE_PLAN,
    assert_trains_alike,
    build,
    prepared,
    texts,
    token_loss,
    train,
    train_plainly,
    weights,
)

import core

ranks = Ranks(2, 4, 8, slow=[4, 8])
SINGLE = ("context=2", "expert=2")
MESHES = (*SINGLE, "expert=2,context=2", "shard=2,expert=2", "context=2,tensor=2")


@ranks.case(each=on(*MESHES, "tensor=2", "expert=2,context=2,tensor=2", kind=["mixture", "Mixtral"]), recompute=True)
def test_recompute(rt, kind):
    model, plan = build(kind, **({"intermediate_size": 2} if kind == "Mixtral" else {}))
    assert_trains_alike(rt, model, plan, atol=1e-9 if kind == "mixture" else 1e-6)


@ranks.case(each=on(*MESHES, "shard=2", "tensor=2", "replicate=2"), offload=True, precision="16-mixed")
def test_offload_with_loss_scaling(rt):
    state = assert_trains_alike(rt, *build("mixture"))  # autocast leaves float64 alone
    before, (x, y) = weights(rt, state["model"]), texts(2).tensors
    rt.backward(token_loss(state["model"], x, y) * (torch.inf if rt.data_rank == 0 else 1))
    assert rt.optimizer_step(state["optimizer"]).skipped
    assert_same(weights(rt, state["model"]), before, atol=0)


@ranks.case(each=on(*MESHES, kind=["mixture", "Mixtral"]), precision="bf16-mixed")
def test_mixed_precision_is_close_to_one_process(rt, kind):
    model, plan = build(kind, torch.float32)
    x, y = texts(4).tensors
    with torch.autocast("cpu", torch.bfloat16):
        expected = token_loss(model, x, y)
    loss = token_loss(rt.prepare(model, plan=plan), x, y)
    rt.backward(loss)
    assert_same(loss, expected, atol=0.05)


@ranks.case(each=on(*MESHES, kind=["Llama", "Mixtral"]))
def test_lora(rt, kind):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    assert_trains_alike(rt, peft.get_peft_model(build(kind)[0], config).double(), None, atol=1e-6)


@ranks.case(sizes=(2,), each=on("tensor=2"))
def test_dora_keeps_its_layers_whole(rt):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], use_dora=True)
    with told() as messages:
        assert_trains_alike(rt, peft.get_peft_model(build("Llama")[0], config).double(), None, atol=1e-6)
    assert ["4 layer(s)" in each for each in messages] == [True] * rt.is_global_zero


@ranks.case(sizes=(2,), each=on("expert=2"))
def test_lora_on_the_experts_themselves_is_refused(rt):
    import peft

    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(core.CoreError, match=r"have an adapter.*The mesh shard=2 would do"):
        rt.prepare(peft.get_peft_model(build("Mixtral")[0], config))


@ranks.case(each=on(*MESHES, kind=["mixture", "Qwen3Moe"]), precision="64")
def test_a_meta_model_gets_the_weights_of_one_process(rt, kind):
    def meta():
        with torch.device("meta"):
            return build(kind, torch.float32)[0]

    expected = weights(rt, rt.prepare(meta(), plan="whole"))
    assert_same(weights(rt, rt.prepare(meta(), plan=MIXTURE_PLAN if kind == "mixture" else None)), expected, atol=0)


@ranks.case(each=on(*MESHES))
def test_one_rank_uses_the_plain_model_inside_unsharded(rt):
    model, plan = build("mixture")
    reference, x = deepcopy(model), texts(2).tensors[0]
    model = rt.prepare(model, plan=plan)
    with rt.unsharded(model), torch.no_grad():
        if rt.is_global_zero:
            output = deepcopy(model)(x)
            assert type(output) is torch.Tensor
            assert_same(output, reference(x))
            model.layers[0].experts.up[3].zero_()
    reference.layers[0].experts.up.data[3] = 0
    assert_same(model(x), reference(x))


@ranks.case(each=on(*SINGLE, "expert=2,context=2", how=["model", "blocks", "step"]) + on("tensor=2", how=["step"]))
def test_compiled(rt, how):
    torch.compiler.reset()
    model, plan = build("mixture", depth=1)
    expected, _ = train_plainly(model)
    for layer in model.layers if how == "blocks" else ():
        layer.compile(backend="aot_eager")
    state = prepared(rt, torch.compile(model, backend="aot_eager") if how == "model" else model, plan)
    train(rt, state, loss=torch.compile(token_loss, backend="aot_eager") if how == "step" else token_loss)
    assert_same(weights(rt, rt.unwrap(state["model"])), expected)


def stint(outer, folder, stations):
    """Make one step with each of the settings, each from the checkpoint of the one before."""
    outer.close()
    for settings in stations:
        with core.Runtime(**settings) as rt:
            state = prepared(rt, *build("mixture"))
            rt.load(folder, state, missing_ok=True)
            train(rt, state, until=state["batches"] + 2)
            rt.save(folder, state)
            result = weights(rt, state["model"])
    return result


@pytest.mark.fsdp
@pytest.mark.parametrize(
    "meshes",
    [
        ["expert=2", "context=2", "replicate=2"],
        pytest.param(["shard=2,expert=2", "context=2,tensor=2", "expert=2,context=2"], marks=pytest.mark.slow),
        pytest.param(["expert=2,tensor=2", "replicate=2,expert=2", "expert=4"], marks=pytest.mark.slow),
    ],
)
def test_any_mesh_loads_what_another_saved(tmp_path, meshes):
    stations = [{"mesh": mesh, "recompute": at == 1, "offload": at == 0} for at, mesh in enumerate(meshes)]
    found = core.launch(stint, tmp_path / "run", stations, devices=2 if "replicate=2" in meshes else 4)
    assert_same(found[0], train_plainly(build("mixture")[0])[0])


def train_with_dropout(outer, layouts):
    outer.close()
    results = []
    for layout, kind in ((layout, kind) for layout in layouts for kind in ("GPT2", "Mixtral")):
        with core.Runtime(exact=True, seed=0, **layout) as rt:
            noise = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
            noise = noise if kind == "GPT2" else {"attention_dropout": 0.2, "router_jitter_noise": 0.1}
            state = prepared(rt, *build(kind, **noise))
            train(rt, state)
            results.append(weights(rt, state["model"]))
    return results


@pytest.mark.fsdp
@pytest.mark.parametrize(
    ("devices", "layouts"),
    [
        (2, [{"mesh": "context=2", "recompute": True}, {"mesh": "expert=2"}]),
        pytest.param(4, [{"mesh": "expert=2,context=2"}, {"mesh": "context=2,tensor=2"}], marks=pytest.mark.slow),
    ],
)
def test_exact_gives_one_processs_draws(devices, layouts):
    expected = core.launch(train_with_dropout, [{}], devices=1)[0]
    assert_same(core.launch(train_with_dropout, layouts, devices=devices)[0], expected * len(layouts), atol=1e-6)


def test_a_strategy_that_cannot_serve_the_settings_names_those_that_it_can():
    with pytest.raises(core.CoreError, match=r"'ddp' cannot be used: .*mesh's expert axis; it can serve replicate=4"):
        core.launch(print, strategy="ddp", mesh="replicate=2,expert=2")
    with pytest.raises(core.CoreError, match="'single' cannot be used: it cannot offload"):
        core.Runtime(strategy="single", offload=True)
    with pytest.raises(core.CoreError, match=r"no axis 'ep'. Did you mean 'expert'"):
        core.Runtime(mesh="ep=2")
