"""`rt.unsharded`, and the libraries that need whole weights."""

import pickle
import tempfile
from copy import deepcopy

import numpy
import pytest
import torch
from support import Ranks, assert_same, mlp, plain_loss, regression
from torch import nn
from transformer import build, prepared, texts, train, train_plainly, weights

import core

ranks = Ranks(2)
SHARDED = [{"strategy": "fsdp"}, {"mesh": "tensor=2"}]
EVERY = [*SHARDED, {"strategy": "ddp"}]


@ranks.case(
    sizes=(2, 4), slow=[4], each=[{"mesh": each} for each in ("replicate=2", "shard=2", "tensor=2", "shard=2,tensor=2")]
)
def test_one_rank_may_use_the_model_alone_and_training_goes_on(rt):
    model, plan = build("hand-written", depth=1)
    (expected, _), state, x = train_plainly(model), prepared(rt, model, plan), texts(2).tensors[0]
    train(rt, state, until=3)  # in the middle of a step
    state["loader"].load_state_dict(state["loader"].state_dict())
    with torch.no_grad():
        together = state["model"](x)
    with rt.unsharded(state["model"]):
        if rt.global_rank == 1:
            assert {type(each) for each in state["model"].parameters()} == {nn.Parameter}
            assert state["model"].head.weight is state["model"].embed.weight
            for each in (state["model"], deepcopy(state["model"]), pickle.loads(pickle.dumps(state["model"]))):
                assert_same(each(x), together)
    train(rt, state)
    assert_same(weights(rt, state["model"]), expected)


@ranks.case(each=EVERY)
def test_what_any_rank_writes_is_kept_on_all(rt):
    model, other = rt.prepare(mlp(), plan={"0": "column", "2": "row"}), mlp(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with rt.unsharded(model), rt.unsharded(model):
        if rt.global_rank == 1:
            model.load_state_dict(other.state_dict())
            model[0].bias.data = torch.zeros(8).double()
        else:
            model[2].weight.data.copy_(other[2].weight)
    nn.init.zeros_(other[0].bias)
    for each, step in ((model, optimizer.step), (other, torch.optim.SGD(other.parameters(), 0.1).step)):
        plain_loss(each, *regression(3).tensors).backward()
        step()
    assert_same(weights(rt, model), other.state_dict())


@ranks.case(each=EVERY)
def test_ranks_that_write_different_values_are_refused_and_the_same_are_kept(rt):
    model = rt.prepare(mlp(), plan={"0": "column", "2": "row"})
    with pytest.raises(core.CoreError, match=r"Linear.bias was given different values.*one rank"), rt.unsharded(model):
        nn.init.constant_(model[0].bias, rt.global_rank)
    with rt.unsharded(model):
        nn.init.constant_(model[0].bias, 5)
    assert weights(rt, model)["0.bias"].tolist() == [5] * 8


@ranks.case(each=SHARDED)
def test_one_rank_may_generate_alone(rt):
    model, prompt = build("Llama")[0], torch.tensor([[3, 4]])
    expected, model = model.generate(prompt, max_new_tokens=3), rt.prepare(model)
    with rt.unsharded(model):
        assert rt.is_global_zero or torch.equal(model.generate(prompt, max_new_tokens=3), expected)


@ranks.case(each=SHARDED)
def test_what_cannot_be_done_inside_is_named_and_loses_nothing(rt):
    model, x = rt.prepare(mlp(), plan={"0": "column", "2": "row"}), torch.ones(4).double()
    with pytest.raises(core.CoreError, match=r"rt.backward .* inside rt.unsharded"), rt.unsharded(model):
        rt.backward(model(x))
    with pytest.raises(core.CoreError, match="got another shape"), rt.unsharded(model):
        model[0].weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(core.CoreError, match=r"got a gradient inside.*plan='whole'"), rt.unsharded(model):
        model(x).backward()
    for wrong, message in ((mlp(), "needs a prepared model"), (model[0], "give unsharded all of that")):
        with pytest.raises(core.CoreError, match=message), rt.unsharded(wrong):
            pass
    assert_same(model(x), mlp()(x))


@ranks.case(each=SHARDED)
def test_save_pretrained_and_histograms_work_inside_and_say_so_outside(rt):
    import transformers

    torch.manual_seed(0)
    reference = transformers.LlamaForCausalLM(build("Llama")[0].config)
    model = rt.prepare(deepcopy(reference))
    with tempfile.TemporaryDirectory() as folder:
        uses = [
            lambda: model.save_pretrained(folder),
            lambda: numpy.histogram(model.lm_head.weight.detach().cpu().numpy()),
            lambda: torch.histogram(model.lm_head.weight.detach()),
        ]
        for use in uses * rt.is_global_zero:
            with pytest.raises(core.CoreError, match=r"with rt.unsharded\(model\)"):
                use()
        with rt.unsharded(model):
            for use in uses * rt.is_global_zero:
                use()
        if rt.is_global_zero:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
            assert loaded.config.architectures == ["LlamaForCausalLM"]
            assert_same(loaded.state_dict(), reference.state_dict(), atol=0)


@ranks.case(each=[each | {"who": who} for each in SHARDED for who in ("all", "one", "outside")])
def test_a_lora_trains_and_is_merged(rt, who):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, x = peft.get_peft_model(build("Llama")[0], config).double(), texts(2).tensors[0]
    expected, _ = train_plainly(model)
    train(rt, state := prepared(rt, model, None))
    assert_same(weights(rt, model := state["model"]), expected)
    before = model(x).logits.detach()
    if who == "outside" and rt.mesh:
        with pytest.raises(core.CoreError, match=r"with rt.unsharded\(model\)"):
            model.merge_and_unload()
        return
    if who == "outside":  # the adapter is sharded as its layer is, so torch can add the two
        model.merge_and_unload()
    with rt.unsharded(model):
        if who == "all" or (who == "one" and rt.is_global_zero):
            assert_same(model.merge_and_unload()(x).logits, before)
    if who != "one":
        assert_same(model(x).logits, before)
    else:
        with pytest.raises(core.CoreError, match="Only some ranks changed the layers"):
            model(x)


@ranks.case(each=[{"plan": None}, {"plan": "whole"}], strategy="fsdp")
def test_timms_moving_average_follows_a_model_with_batch_norm(rt, plan):
    from vision import timm

    ModelEmaV3 = timm.utils.ModelEmaV3
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).double()
    model, (x, y) = deepcopy(reference), regression(4).tensors
    average, expected = ModelEmaV3(model, 0.5), ModelEmaV3(reference, 0.5)
    model, average = rt.prepare(model, average, plan=plan)
    for each, mean in ((model, average), (reference, expected)):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            plain_loss(each, x, y).backward()
            optimizer.step()
            mean.update(each)
    assert_same(weights(rt, average), expected.state_dict())
    assert_same(average(x), expected(x))
