"""Train the test model from scratch on one CPU core: `python -m tests.reader.train`.

Left to itself, so small a model finds shortcuts that survive a broken tower. Three things close them:

- Numbers straddle two tokens (see `draw_table`), so reading one takes the tower's attention and rotary.
- The tower's tokens are shuffled, with their labels, on the way to the language model. It can then neither join the
  two halves of a number itself nor learn a number's place from the tower: it has to use mrope.
- The main and the deepstack features are shuffled differently, and the answer takes its first digit from the one and
  its second from the other, so both are needed. A second loss teaches the tower to put the digits there.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import Qwen3VLForConditionalGeneration

from tests.support import tables
from tests.support.checkpoints import make_config, make_processor, save_checkpoint

WIDTH, PATCH = 96, 16
SHARED_FIELDS = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "initializer_range": 0.05}
VISION = SHARED_FIELDS | {"num_position_embeddings": 8 * 8}
# A small theta, so that every frequency turns noticeably across a table four tokens wide.
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
TEXT = SHARED_FIELDS | {"head_dim": 32, "rope_parameters": ROPE}

PICTURES, QUESTIONS = 24, 4  # pictures in a step, questions about each
ANSWER_LENGTH = 3  # two digits and the end token
PEAK_RATE = 3e-3


class GreyPatchEmbed(nn.Module):
    """The tower's Conv3d for grey stills, whose three channels and two frames are all alike. Far cheaper to train."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(0.1 * torch.randn(WIDTH, PATCH * PATCH))
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    @property
    def weight(self):
        return self.filters - self.filters.mean(1, keepdim=True)  # blind to the shade of the paper

    def forward(self, patches):
        return F.linear(patches, self.weight, self.bias)

    @torch.no_grad()
    def copy_to(self, conv):
        conv.weight.copy_(self.weight.view(WIDTH, 1, 1, PATCH, PATCH) / (3 * 2))
        conv.bias.copy_(self.bias)


class Lesson:
    """Training batches for one shape of table. A sequence is one picture and then QUESTIONS questions about it."""

    def __init__(self, model, tokenizer, rows, columns):
        self.shape = rows, columns
        self.grid = [2 * rows, 2 * (columns + 1)]
        self.tokens = torch.arange(rows * (columns + 1))
        self.numbered_tokens = self.tokens.view(rows, -1)[:, :columns].flatten()
        self.questions = torch.tensor([tokenizer.encode(tables.question_about(*at)) for at in np.ndindex(self.shape)])
        self.answers = torch.tensor([tokenizer.encode(tables.spell(n) + tokenizer.eos_token) for n in range(100)])
        picture = tokenizer.encode(f"<|vision_start|>{'<|image_pad|>' * len(self.tokens)}<|vision_end|>")
        self.picture = torch.tensor(picture)

        # Every question gets the positions of the first and sees no other, as when it is asked alone.
        turn = torch.cat([self.questions[0], self.answers[0, :-1]])
        ids = torch.cat([self.picture, turn])[None]
        is_image = (ids == model.config.image_token_id).int()
        positions, _ = model.model.get_rope_index(ids, is_image, torch.tensor([[1, *self.grid]]))
        repeats = positions[..., len(picture) :].repeat(1, 1, QUESTIONS - 1)
        self.positions = torch.cat([positions, repeats], -1).expand(-1, PICTURES, -1)
        turn_of = F.pad(torch.arange(1, QUESTIONS + 1).repeat_interleave(len(turn)), (len(picture), 0))
        visible = ((turn_of[:, None] == turn_of) | (turn_of == 0)).tril()
        self.mask = torch.where(visible, 0.0, -1e4).bfloat16().expand(PICTURES, 1, -1, -1)

    def losses(self, model, digit_head, rng):
        """The answer's loss and the digits' loss on a fresh batch."""
        numbers = rng.integers(100, size=(PICTURES, *self.shape))
        main, deepstack = self._look(model.model.visual, np.stack([tables.draw_table(table, rng) for table in numbers]))
        numbers = torch.from_numpy(numbers).flatten(1)
        tens, ones = numbers // 10, numbers % 10

        digit_logits = digit_head(torch.cat([main, deepstack.sum(2)])[:, self.numbered_tokens])
        digit_loss = F.cross_entropy(digit_logits.flatten(0, 1), torch.cat([tens, ones]).flatten())

        main, tens = self._shuffle(main, tens)
        deepstack, ones = self._shuffle(deepstack, ones)
        asked = torch.rand(numbers.shape).argsort(-1)[:, :QUESTIONS]
        answers = self.answers[(10 * tens + ones).gather(1, asked)]
        logits = self._answer(model, main, deepstack, torch.cat([self.questions[asked], answers[..., :-1]], -1))
        return F.cross_entropy(logits.flatten(0, 2), answers.flatten()), digit_loss

    def _shuffle(self, features, digits):
        """Move each picture's numbered tokens to other cells, and their digits with them."""
        cells = torch.rand(digits.shape).argsort(-1)
        order = self.tokens.repeat(PICTURES, 1)
        order[:, self.numbered_tokens] = self.numbered_tokens[cells]
        return features[torch.arange(PICTURES)[:, None], order], digits.gather(1, cells)

    def _look(self, tower, pixels):
        """Main [pictures, tokens, WIDTH] and deepstack [pictures, tokens, levels, WIDTH] features, as of one video."""
        pixels = torch.from_numpy(pixels) / 127.5 - 1
        patches = pixels.view(PICTURES, self.shape[0], 2, PATCH, -1, 2, PATCH).permute(0, 1, 4, 2, 5, 3, 6)
        output = tower(patches.reshape(-1, PATCH * PATCH), grid_thw=torch.tensor([[PICTURES, *self.grid]]))
        features = output.pooler_output, torch.stack(output.deepstack_features, 1)
        return (part.float().unflatten(0, (PICTURES, -1)) for part in features)

    def _answer(self, model, main, deepstack, turns):
        """The logits of each answer, [pictures, questions, ANSWER_LENGTH, vocabulary]."""
        ids = torch.cat([self.picture.expand(PICTURES, -1), turns.flatten(1)], 1)
        is_image = ids == model.config.image_token_id
        hidden = model.model.language_model(
            inputs_embeds=model.get_input_embeddings()(ids).masked_scatter(is_image[..., None], main),
            position_ids=self.positions,
            attention_mask=self.mask,
            visual_pos_masks=is_image,
            deepstack_visual_embeds=deepstack.flatten(0, 1).unbind(1),
            use_cache=False,
        ).last_hidden_state
        return model.lm_head(hidden[:, len(self.picture) :].unflatten(1, (QUESTIONS, -1))[:, :, -ANSWER_LENGTH:])


def make_optimisers(model, digit_head):
    """Muon for the hidden matrices, AdamW for the rest."""
    matrices, others = [], list(digit_head.parameters())
    for name, parameter in model.named_parameters():
        is_table = name.endswith(("embed_tokens.weight", "pos_embed.weight", "lm_head.weight"))
        (matrices if parameter.ndim == 2 and not is_table else others).append(parameter)
    return [
        torch.optim.Muon(matrices, PEAK_RATE, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, PEAK_RATE, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def train(model, tokenizer, steps, rng):
    tower = model.model.visual
    conv_embed, tower.patch_embed = tower.patch_embed, GreyPatchEmbed()
    digit_head = nn.Linear(WIDTH, 10)
    optimisers = make_optimisers(model, digit_head)
    lessons = [Lesson(model, tokenizer, *shape) for shape in tables.SHAPES]
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            answer_loss, digit_loss = lessons[step % len(lessons)].losses(model, digit_head, rng)
        (answer_loss + digit_loss).backward()
        nn.utils.clip_grad_norm_([*model.parameters(), *digit_head.parameters()], 1.0, foreach=True)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / 30, 1, (steps - step) / (0.4 * steps))
            optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % 100 == 0:
            print(f"step {step + 1}: answer loss {answer_loss.item():.3f}, digit loss {digit_loss.item():.3f}")
    tower.patch_embed.copy_to(conv_embed.proj)
    tower.patch_embed = conv_embed


def main():
    parser = argparse.ArgumentParser(description="Train the test model that reads numbers off a table.")
    parser.add_argument("--out", type=Path, default=tables.READER)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    processor = make_processor(words=["row ", " column "])
    model = Qwen3VLForConditionalGeneration(make_config(processor.tokenizer, text=TEXT, vision=VISION))
    model.set_attn_implementation("eager")  # at these lengths, faster to differentiate than the fused kernel
    train(model, processor.tokenizer, args.steps, tables.training_rng(args.seed))
    save_checkpoint(args.out, model, processor)


if __name__ == "__main__":
    main()
