"""Checks published chat templates against the formats learnt from them: python test/manual/templates.py PATH...

A path is a Jinja file, or a folder that is searched for them. Each template writes replies as its model was taught to.
They must parse back, whole and streamed, and the grammar of a forced call must allow them.
"""

import argparse
import sys
from pathlib import Path

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.checkpoints import real_checkpoint
from support.replies import check_replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    paths, config, failures = parser.parse_args().paths, Config(model_path="any"), 0
    tokenizer = Tokenizer(config, real_checkpoint())
    for file in (file for path in paths for file in (sorted(path.rglob("*.jinja")) if path.is_dir() else [path])):
        # Loading a tokenizer takes seconds, so one is lent each template in turn.
        tokenizer._templates = {"default": file.read_text(encoding="utf-8-sig")}
        template = ChatTemplate(config, tokenizer)
        tools = "its own tool prompt" if template.knows_tools else "tools described"
        name = file.parent.name if file.stem == "chat_template" else file.stem
        try:
            outcome = f"{check_replies(template, tokenizer)} replies"
        except (AssertionError, RequestError, ValueError) as error:
            outcome = f"FAILED: {str(error)[:700]}"
            failures += 1
        print(f"{name}: {template.call_format.name}, {tools}, reasoning {template.reasoning_parser}: {outcome}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
