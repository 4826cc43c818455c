"""Chat messages to token ids, where only the template can write control tokens."""

import re
from collections.abc import Mapping, Sequence
from uuid import uuid4

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that `<|im_end|>` typed in a message stays ten characters."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        # Tags such as Qwen's <think> steer the model too, though they are not marked special.
        self.control_ids = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch(r"<.+>", token.content)
        }
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        # A private copy: these settings must not reach the caller's tokenizer, and threads never change it.
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.add_special_tokens(longest_first)
        self._plain.encode_special_tokens = True
        self._plain.no_truncation()
        self._plain.no_padding()

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The conversation, then the assistant's opener."""
        wedge = uuid4().hex  # breaks typed control tokens while the template's own are found

        def defuse(text: str) -> str:
            return self._control.sub(lambda match: match[0][0] + wedge + match[0][1:], text)

        defused = [{**message, "content": defuse(message["content"])} for message in messages]
        rendered = self.tokenizer.apply_chat_template(defused, tokenize=False, add_generation_prompt=True)
        ids = []
        for index, span in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self.control_ids[span])
            elif span:
                ids += self._plain.encode(span.replace(wedge, ""), add_special_tokens=False).ids
        return ids
