"""Small pictures, and a model that names their colour."""

import base64
import io

from PIL import Image

from slmgate.config.loading import load_config
from slmgate.store.store import Store


def picture(colour, kind="PNG", size=(8, 8), **options):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def pictures_in(messages):
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def redness(messages):
    return str(pictures_in(messages)[-1].getpixel((0, 0))[0])


def outcomes(result):
    with Store(load_config(None).store_folder) as store:
        return store.load_run(result.runs[0].id).outcomes


def shades(folder, n=20):
    """Rows with one instruction, whose gold is how red their image is."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for red in range(n):
        (folder / f"pictures/{red}.png").write_bytes(picture((red, 0, 0)))
    return [{"input": "How red is it?", "image": f"pictures/{red}.png", "expected": str(red)} for red in range(n)]


TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n{% endfor %}>"
)


def tiny_seeing_checkpoint(folder, model_type="idefics3"):
    """A random model, with its processor. SmolVLM-256M is of the type idefics3."""
    import copy

    import torch
    import transformers
    from support.tiny_models import tiny_tokenizer

    torch.manual_seed(0)
    tokenizer, keys = copy.deepcopy(tiny_tokenizer()), {}
    if "llava" in model_type:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        processor = transformers.LlavaProcessor(
            pixels, tokenizer, 4, "default", chat_template=TEMPLATE, num_additional_image_tokens=1
        )
        keys = {"vision_feature_layers": [-1]} if model_type == "vipllava" else {"vision_feature_layer": -1}
    else:
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(pixels, tokenizer, 4, chat_template=TEMPLATE)
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    layers |= {"initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=layers | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "pad_token_id": 0},
        vision_config=layers | {"image_size": 16, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        initializer_range=0.5,
        **keys,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.update(eos_token_id=1, pad_token_id=0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def tiny_projector(path, seed=0):
    """A random projector of Gemma 3's kind, for `tiny_gguf`."""
    import gguf
    import numpy as np
    from support.tiny_gguf import WIDTH

    writer, draw = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    sizes = {"image_size": 32, "patch_size": 4, "embedding_length": 32, "feed_forward_length": 64, "block_count": 1}
    for key, size in (sizes | {"projection_dim": WIDTH, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {"v.patch_embd": (32, 3, 4, 4), "v.position_embd": (64, 32), "mm.input_projection": (32, WIDTH)}
    shapes |= dict.fromkeys(["mm.soft_emb_norm", "v.blk.0.ln1", "v.blk.0.ln2"], (32,))
    shapes |= {f"v.blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "out")}
    for name, shape in (shapes | {"v.blk.0.ffn_up": (64, 32), "v.blk.0.ffn_down": (32, 64)}).items():
        writer.add_tensor(f"{name}.weight", draw.normal(size=shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
