"""A SmolVLM and a BLIP with random weights, small enough to compile and run at once."""

import numpy as np
import tokenizers
import transformers
from PIL import Image
from tokenizers import decoders, models, pre_tokenizers

SPECIAL = [
    "<|im_start|>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    "<end_of_utterance>",
]
TEMPLATE = (
    "<|im_start|>User:{% for part in messages[0]['content'] %}{{ part['text'] or '<image>' }}"
    "{% endfor %}<end_of_utterance>\nAssistant:"
)
WORDS = "User Assistant Yes No Is is there the a bus red blue not two three left right What color"


def tokenizer(special=SPECIAL, **roles):
    """Whole words for `WORDS`, and bytes for the rest."""
    model = tokenizers.Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator([*WORDS.split(), " " + WORDS], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, **roles)


def save(folder):
    """Writes the model and its processor, and gives both. Needs PyTorch."""
    import torch

    words = tokenizer(pad_token="<end_of_utterance>", eos_token="<end_of_utterance>")
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    config = transformers.Idefics3Config(
        vision_config=tower | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 4},
        text_config=tower
        | {"model_type": "llama", "num_hidden_layers": 3, "num_key_value_heads": 2}
        | {"vocab_size": len(words), "eos_token_id": words.eos_token_id},
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=words.pad_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():  # Unit scales would hide a mix-up.
        parameter.normal_(1 if "norm.weight" in name else 0, 0.25)
    pictures = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, do_image_splitting=False
    )
    processor = transformers.Idefics3Processor(pictures, words, 16, chat_template=TEMPLATE)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


BLIP_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] yes no is there a red dog cat ? 2 [DEC]".split()  # noqa: SIM905


def save_blip(folder):
    """Writes a BLIP-VQA and its tokenizer, and gives both. Needs PyTorch."""
    import torch

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 3}
    text = {"vocab_size": len(BLIP_WORDS), "bos_token_id": len(BLIP_WORDS) - 1, "sep_token_id": 3}
    config = transformers.BlipConfig(
        text_config=sizes | text, vision_config=sizes | {"image_size": 48, "patch_size": 8}
    )
    torch.manual_seed(0)
    model = transformers.BlipForQuestionAnswering(config).eval()
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    words = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(BLIP_WORDS)})
    is_special = torch.tensor([word.startswith("[") for word in BLIP_WORDS])
    model.text_decoder.cls.predictions.decoder.bias.data -= 3 * is_special  # So that it answers.
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model, words


def blip_pixels(image, side):
    """An image as transformers' BLIP takes it."""
    import torch

    constants = transformers.image_utils
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)) / 255
    pixels = (pixels - constants.OPENAI_CLIP_MEAN) / constants.OPENAI_CLIP_STD
    return torch.tensor(pixels).float().permute(2, 0, 1)[None]
