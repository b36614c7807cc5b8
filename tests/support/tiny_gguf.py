"""A tiny random GGUF that answers in letters. Its layers add little, so its embeddings decide its answers."""

import string

import gguf
import numpy as np

WIDTH = 64
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def tiny_gguf(path):
    draw = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    writer.add_chat_template("{{ messages[-1].content }}")

    def add(name, rows, scale):
        writer.add_tensor(f"{name}.weight", (scale * draw.normal(size=(rows, WIDTH))).astype(np.float16))

    is_letter = np.array([[chr(max(token - 3, 0)) in string.ascii_letters] for token in range(len(TOKENS))])
    embeddings = draw.normal(size=(len(TOKENS), WIDTH))
    embeddings[:, ::32] = 16  # An outlier in each block, which 4 bits cannot hold together with the other values.
    writer.add_tensor("token_embd.weight", embeddings.astype(np.float16))
    add("output", len(TOKENS), is_letter)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        add(f"blk.0.{name}", WIDTH, 0.01)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", (np.arange(WIDTH) % 32 > 0).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
