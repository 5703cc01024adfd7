"""MMDetection's transformer detectors, made small, with random weights that tell queries apart."""

import copy
import functools
from pathlib import Path

import mmdet
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope

from mmdet_asap.engine.configs import sections

CONFIGS = {
    'detr': 'detr/detr_r50_8xb2-150e_coco.py',
    'conditional': 'conditional_detr/conditional-detr_r50_8xb2-50e_coco.py',
    'deformable': 'deformable_detr/deformable-detr_r50_16xb2-50e_coco.py',
    'two_stage': 'deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py',
    'dino': 'dino/dino-4scale_r50_8xb2-12e_coco.py',
    'ddq': 'ddq/ddq-detr-4scale_r50_8xb2-12e_coco.py',
    'mask2former': 'mask2former/mask2former_r50_8xb2-lsj-50e_coco.py',
    'maskformer': 'maskformer/maskformer_r50_ms-16xb1-75e_coco.py',
}
SMALLER = dict(num_queries=20, max_per_img=10, feedforward_channels=160, num_layers=2)


def small_config(name):
    cfg = Config.fromfile(Path(mmdet.__file__).parent / '.mim/configs' / CONFIGS[name]).model
    cfg.backbone.update(depth=18, base_channels=16, stem_channels=16, init_cfg=None)
    for section in sections(cfg):
        section.update({key: value for key, value in SMALLER.items() if key in section})
    reader = cfg.get('neck') or cfg.panoptic_head
    reader.in_channels = [channels // 16 for channels in reader.in_channels]
    if name == 'mask2former':
        reader.transformer_decoder.num_layers = 4  # it then returns to the first level
    return cfg


@functools.cache
@torch.no_grad()
def _built(name):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(small_config(name)).eval()
    for path, weight in model.named_parameters():
        if path == 'level_embed':  # which only `init_weights` fills
            weight.normal_()
        elif path.endswith(('sampling_offsets.weight', 'attention_weights.weight')):  # zeros
            weight.normal_(std=0.05)
        elif path.endswith('in_proj_bias'):
            weight.normal_(std=0.3)
    return model


def small(name):
    return copy.deepcopy(_built(name))


def batch(*sizes):
    """Pictures of noise with these heights and widths, each resized from another size."""
    generator = torch.Generator().manual_seed(1)
    images = [torch.randint(256, (3, *size), generator=generator).byte() for size in sizes]
    metas = (dict(img_shape=(h, w), ori_shape=(2 * h, 4 * w)) for h, w in sizes)
    samples = [DetDataSample(metainfo=dict(meta, scale_factor=(0.25, 0.5))) for meta in metas]
    return dict(inputs=images, data_samples=samples)


@torch.no_grad()
def predict(model, *sizes):
    return [sample.pred_instances for sample in model.test_step(batch(*sizes))]
