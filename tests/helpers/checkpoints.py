"""Writes tiny Hugging Face directories without transformers."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from tf_nlm.text.byte_pair_tokenizer import BYTE_ALPHABET, END_OF_TEXT
from tf_nlm.text.word_piece_tokenizer import SPECIAL_TOKENS

BYTE_PAIRS = [*BYTE_ALPHABET, END_OF_TEXT]
WORD_PIECES = [
    *SPECIAL_TOKENS,
    "a",
    "boat",
    "on",
    "the",
    "lake",
    "Lake",
    "##s",
    "é",
    "e",
    "中",
    "-",
]
WIDTH, POSITION_COUNT = 8, 32


def update_json(path, values):
    path.parent.mkdir(exist_ok=True)
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(stored | values))


def write_modules(directory, settings, types=("Transformer", "Pooling")):
    """Adds the files of sentence-transformers."""
    modules = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(types)
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    update_json(directory / "1_Pooling/config.json", {"pooling_mode": "mean"})
    update_json(directory / "sentence_bert_config.json", settings)


def write_bert(directory, added_tokens=(), lowercase=True):
    ids = {token: index for index, token in enumerate(WORD_PIECES)}
    tokenizer = tokenizers.BertWordPieceTokenizer(ids, lowercase=lowercase)
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITION_COUNT,
    }
    row_counts = {"word": config["vocab_size"], "position": POSITION_COUNT, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (x, WIDTH) for name, x in row_counts.items()}
    layers = {"embeddings.LayerNorm": (WIDTH,)}
    for name in ("query", "key", "value"):
        layers[f"encoder.layer.0.attention.self.{name}"] = (WIDTH, WIDTH)
    for name in ("attention.output", "intermediate", "output"):
        layers[f"encoder.layer.0.{name}.dense"] = (WIDTH, WIDTH)
    for name in ("attention.output", "output"):
        layers[f"encoder.layer.0.{name}.LayerNorm"] = (WIDTH,)
    _write_model(directory, config, shapes, layers)


def write_gpt2(directory, post_processor=None, is_classifier=False):
    ids = {token: index for index, token in enumerate(BYTE_PAIRS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([END_OF_TEXT])
    if post_processor:
        tokenizer.post_processor = post_processor
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2ForSequenceClassification" if is_classifier else "GPT2LMHeadModel"],
        "vocab_size": len(ids),
        "eos_token_id": ids[END_OF_TEXT],
        "n_embd": WIDTH,
        "n_inner": WIDTH,
        "n_layer": 1,
        "n_head": 2,
        "n_positions": POSITION_COUNT,
    }
    shapes = {"wte.weight": (len(ids), WIDTH), "wpe.weight": (POSITION_COUNT, WIDTH)}
    if is_classifier:
        shapes["score.weight"] = (2, WIDTH)
    layers = dict.fromkeys(("ln_f", "h.0.ln_1", "h.0.ln_2"), (WIDTH,))
    layers |= dict.fromkeys(("h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"), (WIDTH, WIDTH))
    _write_model(directory, config, shapes, layers | {"h.0.attn.c_attn": (WIDTH, 3 * WIDTH)})
    return tokenizer


def _write_model(directory, config, shapes, layers):
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(size=x).astype(np.float32) for name, x in shapes.items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    update_json(directory / "config.json", config)
