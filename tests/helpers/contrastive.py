"""Tiny random models of SigLIP's family, written by transformers, which is the oracle."""

from string import ascii_lowercase

import torch
import transformers

from tests.helpers.checkpoints import make_tokenizer

TEXT_LENGTH = 24
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def _letters():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *ascii_lowercase]
    return transformers.Siglip2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])


def write_contrastive(folder, name):
    """`name` starts transformers' classes: Siglip, Siglip2 or CLIP."""
    torch.manual_seed(3)
    tokenizer = _letters() if name == "Siglip2" else make_tokenizer()  # SigLIP 2 always loads its own class.
    tokenizer.pad_token = tokenizer.eos_token
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _TOWER | ids | {"vocab_size": len(tokenizer), "max_position_embeddings": TEXT_LENGTH}
    sizes, preprocessing = {
        "Siglip": ({"image_size": 16}, {"size": {"height": 16, "width": 16}}),
        "Siglip2": ({"patch_size": 16}, {}),
        "CLIP": ({"image_size": 16}, {"size": {"shortest_edge": 16}, "crop_size": 16}),
    }[name]
    kind = getattr(transformers, f"{name}Model")
    model = kind(kind.config_class(text_config=text, vision_config=_TOWER | {"patch_size": 4} | sizes))
    model.logit_scale.data.fill_(1.5)
    model.save_pretrained(folder)
    images = getattr(transformers, f"{name}ImageProcessorPil")(**preprocessing)
    getattr(transformers, f"{name}Processor")(image_processor=images, tokenizer=tokenizer).save_pretrained(folder)
    return folder
