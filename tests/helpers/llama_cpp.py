"""Installs llama.cpp from conda-forge, converts SmolVLM to GGUF, and serves it on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from helpers.common import SMALL_MODEL, read_json

STARTUP_TIMEOUT_SECONDS = 120


def install_llama_server(directory):
    """Return the `llama-server` on PATH, or else one installed in `directory`. Return None without micromamba."""
    if path := shutil.which("llama-server"):
        return path
    if not shutil.which("micromamba"):
        return None
    subprocess.run(["micromamba", "create", "-qy", "-p", directory, "-c", "conda-forge", "llama.cpp"], check=True)
    return str(directory / "bin" / "llama-server")


def convert_checkpoint(output_directory):
    """Write the language model in Q8_0 and the one-tile vision encoder in float32. Return both paths."""
    config = read_json(_download_file("config.json"))
    tensors = {name: tensor.float() for name, tensor in load_file(_download_file("model.safetensors")).items()}
    paths = output_directory / "model.gguf", output_directory / "projector.gguf"
    _write_language_model(paths[0], config["text_config"], tensors)
    _write_projector(paths[1], config, tensors)
    return paths


@contextmanager
def serve_llama_cpp(executable, model_path, projector_path):
    """Yield the base URL of a single-threaded server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --alias smolvlm -t 1 -tb 1 -np 1 -c 2048 -fa off --no-warmup".split()
    command = [executable, "-m", model_path, "--mmproj", projector_path, *options]
    with model_path.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            _wait_until_healthy(process, f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _wait_until_healthy(process, url):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(url).is_success:
                return
        time.sleep(0.2)
    raise AssertionError(f"llama-server did not start; its exit status is {process.poll()}")


def _download_file(name):
    return Path(hf_hub_download(SMALL_MODEL, name))


def _write_language_model(path, config, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        if "vision_model" in name or "connector" in name:
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the two halves of a rotary head
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        dtype = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = names.get_name(name.replace("text_model.", ""), (".weight",))
        writer.add_tensor(gguf_name, gguf.quantize(tensor.numpy(), dtype), raw_dtype=dtype)
    _finish_file(writer)


def _add_tokenizer(writer):
    tokenizer = json.loads(_download_file("tokenizer.json").read_bytes())
    added_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    token_ids = tokenizer["model"]["vocab"] | added_ids
    tokens = sorted(token_ids, key=token_ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in added_ids else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(token_ids["<|im_start|>"])
    writer.add_eos_token_id(token_ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(_download_file("chat_template.json"))["chat_template"])


def _write_projector(path, config, tensors):
    vision, writer = config["vision_config"], gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, tensor in tensors.items():
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.numpy())
    _finish_file(writer)


def _finish_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
