"""Learns which variables and values make a chat template turn reasoning on, off, up and down."""

import re
from dataclasses import replace
from typing import Any

from ledgerserve.frontend.chat.conversation import Conversation, Message
from ledgerserve.frontend.chat.prober import USER, Prober

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
USUAL_LEVELS = ("low", "medium", "high")
SWITCH = r"\b(?:(?:enable|use|is)_)?(?:think|thinking|reasoning)(?:_(?:mode|enabled|option|type))?\b"
INVERTED_SWITCH = r"\b(?:no|disable|skip)_(?:think|thinking|reasoning)\b"
EFFORT = r"\b(?:reasoning|thinking)_(?:effort|strength|level)\b"
BUDGET = r"\b(?:reasoning|thinking)_budget\b"
WORDS = (("enabled", "disabled"), ("thinking", "chat"), ("on", "off"), ("think", "no_think"), ("think", "nothink"))
OFF_COMMAND = "/no_think"


class ReasoningSwitch:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        source = prober.tokenizer.chat_template() or ""
        self._quoted = set(re.findall(r"""(?<=["'])\w+(?=["'])""", source))
        self.on: dict[str, Any] = {}
        self._off: dict[str, Any] = {}

        words = sorted(filter(self._quoted.intersection, WORDS), key=lambda pair: not self._quoted.issuperset(pair))
        # A budget is only ever set to 0, since any other number would limit the reasoning.
        for pattern, pairs in (
            (SWITCH, [*words, (True, False)]),
            (INVERTED_SWITCH, [(False, True)]),
            (BUDGET, [(-1, 0)]),
        ):
            for name in sorted(set(re.findall(pattern, source))):
                if pair := next((pair for pair in pairs if self._differ(name, *pair)), None):
                    self._off[name] = pair[1]
                    self.on |= {} if pattern == BUDGET else {name: pair[0]}

        efforts = {name: self._learn_efforts(name) for name in sorted(set(re.findall(EFFORT, source)))}
        self._efforts = {name: values for name, values in efforts.items() if values}
        self._flags = {level: f"{level}_effort" for level in LEVELS if f"{level}_effort" in source}
        for name, values in self._efforts.items():
            if not self._off and values["none"] not in LEVELS:  # The effort is the only switch.
                self._off[name] = values["none"]
                self.on |= {name: values["high"]} if self._render() == self._render(**self._off) else {}
        self._has_command = not self._off and OFF_COMMAND in source and self._obeys_command()

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        given, thinks, effort = conversation.template_kwargs, _thinks(conversation), conversation.reasoning_effort
        chosen: dict[str, Any] = {}
        if effort is not None:
            chosen = {"reasoning_effort": effort} | {name: v.get(effort, effort) for name, v in self._efforts.items()}
            chosen |= {self._flags[effort]: True} if effort in self._flags else {}
        if thinks is None:
            return chosen | given
        if given.keys() & self._off.keys():  # Another of the template's switches might overrule the one that is given.
            return (chosen if effort != "none" else {}) | given
        return {"enable_thinking": thinks} | (self.on | chosen if thinks else chosen | self._off) | given

    def command(self, conversation: Conversation) -> str:
        """For the system prompt, where a template looks for its switch there."""
        return OFF_COMMAND if self._has_command and _thinks(conversation) is False else ""

    def _render(self, **variables: Any) -> str:
        return replace(self._prober, variables=variables).render(USER)

    def _differ(self, name: str, on: Any, off: Any) -> bool:
        return len({self._render(**{name: on}), self._render(**{name: off}), ""}) == 3

    def _obeys_command(self) -> bool:
        endings = {self._prober.render(Message("system", text), USER) for text in (OFF_COMMAND, "probed system")}
        return len({prompt.partition(USER.content)[2] for prompt in endings}) == 2

    def _learn_efforts(self, name: str) -> dict[str, str]:
        """For each effort that a request may name, the nearest that the template knows. Empty if it reads none."""
        prompts = {value: self._render(**self.on | {name: value}) for value in (*LEVELS, "none", "no_think", "other")}
        if len(set(prompts.values())) == 1:
            return {}
        known = [level for level in LEVELS if prompts[level]]
        named = [level for level in known if level in self._quoted]
        if prompts["other"] and prompts["other"] not in (prompts[level] for level in known):  # It prints any word.
            known = [level for level in known if level in named or level in USUAL_LEVELS]
        elif len(named) > 1:  # It takes a level that it does not name for its default, which may be far off.
            known = [level for level in known if level in named or prompts[level] not in map(prompts.get, named)]
        if not known:
            return {}
        nearest = {
            level: min(reversed(known), key=lambda other: abs(LEVELS.index(other) - rank))
            for rank, level in enumerate(LEVELS)
        }
        off = (word for word in ("none", "no_think") if word in self._quoted and prompts[word])
        return nearest | {"none": next(off, known[0])}


def _thinks(conversation: Conversation) -> bool | None:
    """None if the request leaves it to the template and its variables."""
    if conversation.thinking is None and conversation.reasoning_effort is None:
        return None
    # The usual variables win even where the template reads another.
    given = (conversation.template_kwargs.get("enable_thinking"), conversation.template_kwargs.get("thinking"))
    asked = (*given, conversation.thinking, conversation.reasoning_effort != "none")
    return next(one for one in asked if isinstance(one, bool))
