"""SAM 2.1's video model, split into the four stateless graphs that `phacobox.vision.sam` runs."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Sam2VideoConfig, Sam2VideoModel
from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe
from transformers.utils import logging

from phacobox.vision.sam import CELLS, MASK_PX, SAM_PX

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_reference_model(checkpoint: Path, side_px: int = SAM_PX) -> Sam2VideoModel:
    """The reference implementation. No weight depends on `side_px`."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = Sam2VideoConfig.from_pretrained(checkpoint)
    config.image_size = config.prompt_encoder_config.image_size = side_px
    config.vision_config.backbone_config.image_size = [side_px] * 2
    config.vision_config.backbone_feature_sizes = [[side_px // step] * 2 for step in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [side_px // 16] * 2
    model = Sam2VideoModel.from_pretrained(checkpoint, config=config)
    return model.eval().requires_grad_(False)


def normalise_image(rgb: Tensor) -> Tensor:
    """Convert a uint8 image of shape (height, width, 3) to the network's input."""
    scaled = (rgb.float() / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return scaled.permute(2, 0, 1)[None]


class SamGraph(nn.Module):
    def __init__(self, model: Sam2VideoModel) -> None:
        super().__init__()
        self.model = model


class EncoderGraph(SamGraph):
    def __init__(self, model: Sam2VideoModel) -> None:
        super().__init__(model)
        backbone = model.vision_encoder.backbone
        position_embedding = backbone._get_pos_embed((MASK_PX, MASK_PX))
        backbone._get_pos_embed = lambda size: position_embedding  # A constant in the graph.

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        fine, middle, features = self.model.vision_encoder(normalise_image(rgb)).fpn_hidden_states
        decoder = self.model.mask_decoder
        without_memory = features + self.model.no_memory_embedding.view(1, -1, 1, 1)
        return decoder.conv_s0(fine), decoder.conv_s1(middle), features, without_memory


class AttentionGraph(SamGraph):
    """Conditions a frame's features on one object's memories. Age 0 is the prompted frame."""

    def __init__(self, model: Sam2VideoModel) -> None:
        super().__init__(model)
        self.image_position = _compute_position_encoding(
            model.vision_encoder.neck.position_encoding, model.hidden_dim
        )
        self.memory_position = _compute_position_encoding(
            model.memory_encoder.position_encoding, model.mem_dim
        )
        attention = model.memory_attention
        self.cos, self.sin = attention.rotary_emb(self.image_position, attention.position_ids)

    def forward(
        self, features: Tensor, memories: Tensor, ages: Tensor, pointers: Tensor, waits: Tensor
    ) -> Tensor:
        model = self.model
        temporal_encoding = model.memory_temporal_positional_encoding[ages - 1, 0]
        positioned_memories = memories + self.memory_position + temporal_encoding
        pointer_encoding = get_1d_sine_pe(
            waits / (model.config.max_object_pointers_in_encoder - 1), model.hidden_dim
        )
        pointer_chunks = pointers.view(-1, model.hidden_dim // model.mem_dim, model.mem_dim)
        timed_pointers = (
            pointer_chunks
            + model.temporal_positional_encoding_projection_layer(pointer_encoding)[:, None]
        )
        values = torch.cat([memories.flatten(0, 1), pointer_chunks.flatten(0, 1)])

        cells = features.flatten(2).transpose(1, 2) + 0.1 * self.image_position
        for layer in model.memory_attention.layers:
            self_attention, cross_attention = layer.self_attn, layer.cross_attn_image
            normed = layer.layer_norm1(cells)
            keys = self._apply_rope(self_attention.k_proj(normed))[0]
            weights = self._compute_attention(self_attention, normed, keys)
            cells = cells + self_attention.o_proj(weights @ self_attention.v_proj(normed))
            keys = torch.cat([
                self._apply_rope(cross_attention.k_proj(positioned_memories)).flatten(0, 1),
                cross_attention.k_proj(timed_pointers).flatten(0, 1),
            ])  # fmt: skip
            # The weights sum to 1, so `values` can be mixed before projection, at 1/4 the cost.
            weights = self._compute_attention(cross_attention, layer.layer_norm2(cells), keys)
            cells = cells + cross_attention.o_proj(cross_attention.v_proj(weights @ values))
            cells = cells + layer.linear2(layer.activation(layer.linear1(layer.layer_norm3(cells))))
        return model.memory_attention.layer_norm(cells).transpose(1, 2).reshape(1, -1, CELLS, CELLS)

    def _compute_attention(self, attention: nn.Module, cells: Tensor, keys: Tensor) -> Tensor:
        queries = self._apply_rope(attention.q_proj(cells) * attention.scaling)
        return (queries @ keys.T).softmax(dim=-1)

    def _apply_rope(self, vectors: Tensor) -> Tensor:
        """Rotary position embedding, with the pairs swapped by one gather."""
        channels = torch.arange(self.cos.shape[-1])
        signs = 2.0 * (channels % 2) - 1
        return vectors * self.cos + vectors.index_select(-1, channels ^ 1) * (self.sin * signs)


class DecoderGraph(SamGraph):
    """Returns all four masks for one prompt; the caller selects one."""

    def __init__(self, model: Sam2VideoModel) -> None:
        super().__init__(model)
        self.position_embedding = model.get_image_wide_positional_embeddings()

    def forward(
        self, fine: Tensor, middle: Tensor, features: Tensor, points: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model, decoder = self.model, self.model.mask_decoder
        prompt = model.prompt_encoder._embed_points(points[None, None], labels[None, None], False)
        outputs = [decoder.obj_score_token, decoder.iou_token, decoder.mask_tokens]
        tokens, cells = decoder.transformer(
            point_embeddings=torch.cat([*(x.weight for x in outputs), prompt[0, 0]])[None, None],
            image_embeddings=features + model.prompt_encoder.no_mask_embed.weight.view(1, -1, 1, 1),
            image_positional_embeddings=self.position_embedding,
            attention_similarity=None,
        )
        tokens = tokens[0, 0]
        grid = cells.transpose(2, 3).reshape(1, -1, CELLS, CELLS)
        grid = decoder.activation(decoder.upscale_layer_norm(decoder.upscale_conv1(grid) + middle))
        grid = decoder.activation(decoder.upscale_conv2(grid) + fine)
        mask_tokens = tokens[2 : 2 + decoder.num_mask_tokens]
        mixers = [mlp(mask_tokens[i]) for i, mlp in enumerate(decoder.output_hypernetworks_mlps)]
        logits = (torch.stack(mixers) @ grid[0].flatten(1)).view(-1, MASK_PX, MASK_PX)
        presence = decoder.pred_obj_score_head(tokens[0])
        pointers = torch.where(
            presence > 0, model.object_pointer_proj(mask_tokens), model.no_object_pointer
        )
        return logits, decoder.iou_prediction_head(tokens[1]), pointers, presence


class MemoryGraph(SamGraph):
    def forward(self, features: Tensor, logits: Tensor, prompted: Tensor, absent: Tensor) -> Tensor:
        model, config = self.model, self.model.config
        large = functional.interpolate(logits[None, None], (SAM_PX, SAM_PX), mode="bilinear")
        mask = prompted * (large > 0) + (1 - prompted) * large.sigmoid()
        scaled = mask * config.sigmoid_scale_for_mem_enc + config.sigmoid_bias_for_mem_enc
        memory, _ = model.memory_encoder(features, scaled)
        return memory[0].flatten(1).T + absent * model.occlusion_spatial_embedding_parameter


def _compute_position_encoding(encoding: nn.Module, channels: int) -> Tensor:
    shape = torch.Size((1, channels, CELLS, CELLS))
    return encoding(shape, "cpu", torch.float32).flatten(2).transpose(1, 2)
