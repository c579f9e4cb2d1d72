"""LLaVA-NeXT with a Mistral decoder, which was trained on another conversation than Vicuna's."""

from damro_jax.families.chat_template import ChatTemplate
from damro_jax.families.llava_next import LlavaNext, LlavaNextProcessor
from damro_jax.inputs.messages import IMAGE_MARKER, Conversation
from damro_jax.inputs.settings import PictureOptions
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.nn.config import MistralConfig, VisionConfig
from damro_jax.support.files import Json


class MistralProcessor(LlavaNextProcessor):
    decoder_config = MistralConfig

    def __init__(self, files: SmallFiles, vision: VisionConfig, options: PictureOptions) -> None:
        super().__init__(files, vision, options)
        self._chat = ChatTemplate(files, self.tokenizer, IMAGE_MARKER, bos_token="", eos_token="</s>")
        splitter = files.json("tokenizer.json").get("pre_tokenizer") or {}
        self._only_first_is_spaced = splitter.get("prepend_scheme") == "first"

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Mistral's tokenizer.json comes in two forms, of which one opens only the first stretch with a space."""
        return self.unspaced(text) if self._only_first_is_spaced and not first else super().encode(text, first=first)

    def template(self, conversation: Conversation) -> list[int]:
        return self.encode_pieces([*self.start_ids, *self._chat.pieces(conversation)])


class LlavaNextMistral(LlavaNext):
    name = "llava-next-mistral"
    processor = MistralProcessor

    @classmethod
    def reads(cls, config: Json) -> bool:
        return super().reads(config) and (config.get("text_config") or {}).get("model_type") == "mistral"
