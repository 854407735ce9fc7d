"""Answers a prompt with a language model from onnxruntime-genai's model builder.

    python examples/generate.py FOLDER "Why is the sky blue?"

One program serves the prompt and every decoding step, whatever their lengths, and it updates the
key-value cache in place.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jinja2.sandbox
import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import compiler

Run = Callable[[dict[str, Any]], list[Any]]


def empty_cache(program: compiler.Program, decoder: dict[str, Any]) -> dict[str, Any]:
    """The state before the prompt. `decoder` is that part of `genai_config.json`."""
    sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": decoder["head_size"]}
    sizes["past_sliding_length"] = decoder.get("sliding_window", {}).get("window_size")
    return {
        port.name: np.zeros([sizes.get(size, size) for size in port.shape], port.dtype)
        for port in program.inputs
        if port.name.startswith("past")
    }


def greedy_tokens(run: Run, prompt: list[int], cache: dict[str, Any]) -> Iterator[int]:
    """Each step's likeliest token, without end. A step's present state is the next one's past."""
    new, total = prompt, len(prompt)
    while True:
        feed = {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
        logits, *present = run(feed | cache)
        cache = dict(zip(cache, present, strict=True))
        new, total = [int(logits[0, -1].argmax())], total + 1
        yield new[0]


def chat_prompt(folder: Path, tokenizer: CompiledTokenizer, question: str) -> list[int]:
    source = (folder / "chat_template.jinja").read_text("utf-8")
    template = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True).from_string(source)
    messages = [{"role": "user", "content": question}]
    text = template.render(messages=messages, add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    arguments = parser.parse_args()

    folder = arguments.folder
    config = json.loads((folder / "genai_config.json").read_bytes())["model"]
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    model, options = folder / config["decoder"]["filename"], compiler.Options(in_place=["past*"])
    program = compiler.compile(model, arguments.target, options=options)

    prompt = chat_prompt(folder, tokenizer, arguments.question)
    cache = empty_cache(program, config["decoder"])
    text = tokenizer.decode_stream(skip_special_tokens=True)
    for token in itertools.islice(greedy_tokens(program.run, prompt, cache), arguments.tokens):
        if token in np.atleast_1d(config["eos_token_id"]):
            break
        print(text.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
