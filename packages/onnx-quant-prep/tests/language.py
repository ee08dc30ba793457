"""A small language model with a cache, as Optimum exports them, and its tokenizer and folder."""

import json

import numpy as np
import onnx
from builders import normal, parse, run, weight
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{number}" for number in range(996))]
WIDTH = 64
CACHE = ["past_key_values.0.key", "past_key_values.0.value"]


def lines(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[4:], random.integers(4, 14))) for _ in range(count)]


def ids_of(line):
    return np.array([[WORDS.index(word) for word in line.split()]])


def save_tokenizer(folder, *, marked=False, **settings):
    """With `marked`, it adds BERT's special tokens."""
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if marked:
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
        )
        tokenizer.enable_padding(length=40)  # As sentence-transformers saves it. Callers decide.
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"} | settings))
    return folder / "tokenizer.json"


def _attention(tag, cached):
    def joined(name, past):
        return f"Concat<axis = 2>({past}, {name}{tag})" if cached else f"Identity({name}{tag})"

    return f"""
        [key{tag}] k3{tag} = MatMul(h, wk)
        [value{tag}] v3{tag} = MatMul(h, wv)
        k{tag} = Unsqueeze(k3{tag}, second)
        v{tag} = Unsqueeze(v3{tag}, second)
        keys{tag} = {joined("k", "past_keys")}
        values{tag} = {joined("v", "past_values")}
    """


def decoder(merged=False, position_table=None):
    """One attention head. The merged form ignores its cache unless `use_cache_branch` is set."""
    cache = _attention("", cached=True)
    if merged:
        cache = f"""keys, values = If(use_cache_branch) <
            then_branch = later () => (keys1, values1) {{ {_attention("1", cached=True)} }},
            else_branch = first () => (keys0, values0) {{ {_attention("0", cached=False)} }}
        >"""
    model = parse(
        f"""(int64[batch, new] input_ids, int64[batch, all] attention_mask,
            int64[batch, new] position_ids, float[batch, 1, past, {WIDTH}] past_keys,
            float[batch, 1, past, {WIDTH}] past_values {", bool[1] use_cache_branch" * merged})
        => (float[batch, new, {len(WORDS)}] logits, float[batch, 1, all, {WIDTH}] keys,
            float[batch, 1, all, {WIDTH}] values) {{
            [words] tokens = Gather(table, input_ids)
            [positions] places = Gather(position_table, position_ids)
            h = Add(tokens, places)
            {cache}
            [query] q3 = MatMul(h, wq)
            q = Unsqueeze(q3, second)
            flipped = Transpose<perm = [0, 1, 3, 2]>(keys)
            products = MatMul(q, flipped)
            counts = CumSum(attention_mask, one)
            key_counts = Unsqueeze(counts, middle)
            query_positions = Unsqueeze(position_ids, outer)
            query_counts = Add(query_positions, one)
            earlier = LessOrEqual(key_counts, query_counts)
            wide_mask = Unsqueeze(attention_mask, middle)
            real = Cast<to = 9>(wide_mask)
            visible = And(earlier, real)
            masked = Where(visible, products, lowest)
            shares = Softmax(masked)
            mixed4 = MatMul(shares, values)
            mixed = Squeeze(mixed4, second)
            residual = Add(mixed, h)
            [head] raw = MatMul(residual, head_weight)
            logits = Add(raw, offset)
        }}""",
        table=normal(len(WORDS), WIDTH),
        position_table=normal(256, WIDTH) / 4 if position_table is None else position_table,
        wq=weight(WIDTH, WIDTH) / 8,
        wk=weight(WIDTH, WIDTH, seed=1),
        wv=weight(WIDTH, WIDTH, seed=2),
        head_weight=weight(WIDTH, len(WORDS)) * 3,
        one=np.int64(1),
        second=[1],
        middle=[1, 2],
        outer=[1, 3],
        lowest=-1e9,
        offset=-70.0,
    )
    names = dict(zip(["past_keys", "past_values"], CACHE, strict=True))
    return renamed(model, names | {"keys": "present.0.key", "values": "present.0.value"})


def renamed(model, names):
    graphs = [model.graph]
    for graph in graphs:
        for value in (*graph.input, *graph.output):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            graphs += [each.g for each in node.attribute if each.HasField("g")]
    return model


def whole_line(model, line):
    """The logits of every position, from one run with an empty cache."""
    ids = ids_of(line)
    feed = dict.fromkeys(CACHE, np.zeros((1, 1, 0, WIDTH), np.float32))
    if model.graph.input[-1].name == "use_cache_branch":
        feed["use_cache_branch"] = np.array([False])
    positions = np.arange(ids.size)[None]
    return run(
        model, input_ids=ids, attention_mask=np.ones_like(ids), position_ids=positions, **feed
    )[0][0]


def save_folder(folder, model=None, name="model.onnx"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or decoder(), folder / name)
    (folder / "config.json").write_text('{"model_type": "gpt2", "n_positions": 256}')
    save_tokenizer(folder)
    return folder
