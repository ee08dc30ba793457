import pytest
import torch
import transformers
from support import only, upstream
from torch.utils.flop_counter import FlopCounterMode

from graph_logger import capture, record

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"input_ids": torch.tensor([[3, 4, 5]]), "attention_mask": torch.tensor([[1, 1, 0]])}
# transformers 4 makes masks with a custom function under vmap, whose inside cannot be seen.
OPAQUE = {"custom_function_call"}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **SMALL))


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, **sizes))


def bert():
    return transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL))


def vit():
    return transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))


@pytest.mark.parametrize("make", [llama, gpt2, bert, vit])
def test_whole_and_bit_identical(make):
    model = make().train()
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8)} if make is vit else TEXT
    torch.manual_seed(1)
    expected = model(**inputs)[0]
    torch.manual_seed(1)
    with record(model) as recording:
        actual = model(**inputs)[0]
    graph = recording.graph
    assert torch.equal(actual, expected)
    assert graph.parameter_count == model.num_parameters()
    assert graph.findings == ()
    first = next(node for node in graph.nodes if node.kind == "output")
    reached = {graph.nodes[node].name for node in upstream(graph, first)}
    assert reached >= set(inputs)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_cache_comes_in_and_goes_out(make):
    model = make().eval()
    cache = model(TEXT["input_ids"], use_cache=True).get("cache")
    if cache is None:
        pytest.skip("this transformers has no `cache` argument")
    graph = capture(model, torch.tensor([[6]]), cache=cache, use_cache=True)
    inputs = [node for node in graph.nodes if node.kind == "input"]
    assert [node.shapes[0] for node in inputs[1:]] == [(1, 2, 3, 4)] * 4
    assert {node.id for node in inputs} <= upstream(graph, only(graph, name="output.logits"))
    new_keys = next(n for n in graph.nodes if n.kind == "output" and n.name.endswith("[0].keys"))
    assert new_keys.shapes == ((1, 2, 4, 4),)
    sources = {node.name for node in inputs if node.id in upstream(graph, new_keys)}
    assert sources == {"input_ids", "cache.layers[0].keys"}
    assert not any(node.kind == "untracked" for node in graph.nodes)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "config", "inputs"),
    [
        ("BertForMaskedLM", "BertConfig", TEXT | {"labels": TEXT["input_ids"]}),
        ("GPT2LMHeadModel", "GPT2Config", TEXT | {"labels": TEXT["input_ids"]}),
        ("LlamaForCausalLM", "LlamaConfig", TEXT | {"labels": TEXT["input_ids"]}),
        (
            "ViTForImageClassification",
            "ViTConfig",
            {"pixel_values": torch.ones(1, 3, 8, 8), "labels": torch.tensor([1])},
        ),
    ],
    ids=["bert", "gpt2", "llama", "vit"],
)
def test_a_stock_training_step_has_no_finding(kind, config, inputs, attention):
    sizes = SMALL | {"vocab_size": 9, "image_size": 8, "patch_size": 4, "eos_token_id": 0}
    model = getattr(transformers, kind)(
        getattr(transformers, config)(attn_implementation=attention, bos_token_id=0, **sizes)
    )
    with record(model.train(), measure=True) as recording:
        model(**inputs).loss.backward()
    assert recording.graph.findings == ()
    assert {node.op for node in recording.graph.nodes if node.uncounted} <= OPAQUE


def test_mixtrals_experts_are_counted():
    def mixtral(**options):
        torch.manual_seed(0)
        sizes = SMALL | {"hidden_size": 16, "intermediate_size": 32, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(
            vocab_size=9, attn_implementation="eager", **sizes, **options
        )
        return transformers.MixtralForCausalLM(config).eval()

    with FlopCounterMode(display=False) as counter:
        mixtral(experts_implementation="eager")(**TEXT)
    graph = capture(mixtral(), **TEXT)
    assert graph.flops == counter.get_total_flops()
    assert {node.op for node in graph.nodes if node.uncounted} <= OPAQUE


def test_capture_leaves_the_hidden_states_of_later_calls_alone():
    config = transformers.LlamaConfig(vocab_size=9, **SMALL)
    model, tokens = transformers.LlamaModel(config), torch.ones(1, 2, dtype=torch.long)
    capture(model, tokens, output_hidden_states=True)
    assert len(model(tokens, output_hidden_states=True).hidden_states) == 3
