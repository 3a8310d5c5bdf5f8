"""A real checkpoint that recites a script, with Qwen3's markers, so that a test knows what a server must parse.

Its layers add nothing, so each token alone decides the next. Each line of the script is a token of its own.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import EOS, TOKENIZER_SIZE, tiny_checkpoint
from tokenizers import AddedToken, Tokenizer

SCRIPT = [
    "<think>",
    "\nThey ask",
    " about rain.\n",
    "</think>",
    "\n\n",
    "I will look",
    " it up 🌧\n",
    "<tool_call>",
    '\n{"name": "wea',
    'ther", "arguments": ',
    '{"city": "Tro',
    'msø"}}\n',
    "</tool_call>",
    '\n<tool_call>\n{"name": "now",',  # The same markers again, but spelled: a token has only one successor.
    ' "arguments": {}}\n</tool_call>',
]
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:"
    "{% if enable_thinking is false %}<think></think>{{ '\\n\\n' }}{% endif %}{% endif %}"
)


def scripted_checkpoint(folder, scripts=None, template=TEMPLATE, **config):
    """`scripts` has the lines to recite after each character that a prompt may end with."""
    scripts = scripts or {":": SCRIPT}
    lines = [line for script in scripts.values() for line in script]
    folder = tiny_checkpoint(folder, vocab_size=TOKENIZER_SIZE + len(lines), **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Qwen leaves its markers plain and Mistral makes them special, so here are some of each.
    tokenizer.add_tokens([AddedToken(line, special=line.startswith("<tool"), normalized=False) for line in lines])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))

    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    weights["model.norm.weight"].fill_(1)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    chains = [[tokenizer.token_to_id(token) for token in (start, *script)] for start, script in scripts.items()]
    order = [token for chain in chains for token in chain]
    embedding[order] = torch.eye(len(order), embedding.shape[1])
    head[:, : len(order)] = 0
    for place, successor in enumerate(token for chain in chains for token in (*chain[1:], EOS)):
        head[successor, place] = 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
