"""Each part of the plug-in module against a slow, obvious version."""

import math
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from helpers import tiny_config
from snakeclef.views.pooling import PooledLogits
from snakeclef.vision.pim import FPN, GraphCombiner, MlpCombiner, PimLoss, Selector, SumCombiner, four_maps
from snakeclef.vision.pim.taps import pooled_to
from snakeclef.vision.training.losses import elal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module.eval()


@pytest.mark.parametrize("hidden_layer", [False, True])
def test_the_selector(hidden_layer):
    selector, points = scrambled(Selector(6, 5, 3, hidden_layer)), torch.randn(2, 10, 6)
    selection = selector(points)
    for photo in range(2):
        logits = [selector.classifier(selector.hidden(point[None])[0]) for point in points[photo]]
        most_confident = sorted(range(10), key=lambda place: -max(logits[place].softmax(0)).item())[:3]
        assert selection.kept[photo].tolist() == most_confident
        assert_close(selection.logits[photo], torch.stack(logits))
        assert_close(selection.features[photo], points[photo, most_confident])
    of_the_mean = selector(points.mean(1, keepdim=True).expand_as(points)).logits[:, 0]
    assert torch.allclose(selection.logits.mean(1), of_the_mean, atol=1e-5) != hidden_layer


def test_pooling_a_map_by_hand():
    feature_map = torch.arange(9.0).view(1, 3, 3, 1)
    assert pooled_to(feature_map, 2)[0, ..., 0].tolist() == [[2, 3.5], [6.5, 8]]
    assert pooled_to(feature_map, 3) is pooled_to(feature_map, None) is feature_map


@pytest.mark.parametrize("learned", [False, True])
def test_the_fpn(learned):
    grids, channels = [(7, 5), (4, 3), (2, 2), (2, 2)], [3, 4, 5, 6]
    fpn = scrambled(FPN(channels, grids, 8, learned))
    maps = [torch.randn(2, math.prod(grid), count) for grid, count in zip(grids, channels, strict=True)]
    expected = [fpn.project[3](maps[3])]
    for level in (2, 1, 0):
        coarse = expected[0].transpose(1, 2)
        if level < 2 and learned:
            coarse = F.linear(coarse, fpn.enlarge[level].weight, fpn.enlarge[level].bias)
        elif level < 2:
            coarse = F.interpolate(coarse.unflatten(2, grids[level + 1]), grids[level], mode="bilinear").flatten(2)
        expected.insert(0, fpn.project[level](maps[level]) + coarse.transpose(1, 2))
    assert_close(fpn(maps), expected)


@pytest.mark.parametrize("ratios", [[1 / 4], [1 / 2, 1 / 4], [1, 1 / 2, 1 / 128]])
def test_the_graph_combiner(ratios):
    combiner, batch = scrambled(GraphCombiner(12, 6, 5, ratios)), torch.randn(2, 12, 6)
    for photo, nodes in enumerate(batch):
        for layer, ratio in zip(combiner.layers, ratios, strict=True):
            pooled = [sum(weight * node for weight, node in zip(row, nodes, strict=True)) for row in layer.pool.weight]
            assert len(pooled) == max(1, int(12 * ratio))
            nodes = []
            for j, receiver in enumerate(pooled):
                total = 0
                for i, sender in enumerate(pooled):
                    edge = layer.adjacency[i, j] + layer.gate * torch.tanh(layer.query(sender) - layer.key(receiver))
                    total = total + edge * layer.convolution(sender)
                nodes.append(layer.norm(total))
        vector = sum(weight * node for weight, node in zip(combiner.pool, nodes, strict=True))
        assert_close(combiner(batch)[photo], combiner.classifier(vector), atol=1e-4, rtol=1e-4)


def test_the_sum_and_mlp_combiners():
    nodes, plain, mlp = torch.randn(1, 3, 4), scrambled(SumCombiner(4, 5)), scrambled(MlpCombiner(3, 4, 5))
    assert_close(plain(nodes)[0], plain.classifier(sum(nodes[0]) / 3))
    assert_close(mlp(nodes)[0], mlp.classifier(torch.cat(list(nodes[0])) / 3))


@pytest.mark.parametrize("weights", [(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (0.5, 2, 5, 1)])
def test_each_loss_term_with_elal_and_soft_targets(weights):
    sizes = [(9, 4), (4, 1), (4, 4)]  # the last map drops nothing
    selections = [scrambled(Selector(6, 5, keep))(torch.randn(2, points, 6)) for points, keep in sizes]
    combined, targets, shift = torch.randn(2, 5), torch.rand(2, 5).softmax(1), torch.randn(5)
    ours = PimLoss(*weights)(selections, combined, targets, partial(elal, shift=shift))
    for photo in range(2):

        def cross_entropy(logits, target=targets[photo]):
            return F.cross_entropy(logits + shift, target)

        block = selected = flattening = 0
        for selection in selections:
            logits, kept = selection.logits[photo], selection.kept[photo].tolist()
            block += cross_entropy(sum(logits) / len(logits))
            selected += sum(cross_entropy(logits[place]) for place in kept) / len(kept)
            if dropped := [place for place in range(len(logits)) if place not in kept]:
                flattening += F.mse_loss(logits[dropped].tanh(), -torch.ones(len(dropped), 5))
        terms = block, selected, flattening, cross_entropy(combined[photo])
        assert_close(ours[photo], sum(weight * term for weight, term in zip(weights, terms, strict=True)))


def test_swin_is_tapped_after_each_merging():
    swin = timm.create_model("swin_large_patch4_window12_384", embed_dim=24, depths=(1, 1, 1, 1)).eval()
    images, merged = torch.randn(1, 3, 384, 384), []
    maps = four_maps(swin, images)
    assert [math.prod(points.shape[1:3]) for points in maps] == [2304, 576, 144, 144]
    for stage in swin.layers[1:]:
        stage.downsample.register_forward_hook(lambda _, __, output: merged.append(output))
    last = swin.forward_features(images)
    assert_close(maps, [*merged, last])


def test_pooling_the_heads_by_hand():
    heads = np.log(np.array([[[[0.6, 0.4], [0.1, 0.9], [0.7, 0.3], [0.5, 0.5]]]], np.float32))
    model = tiny_config(head="pim", pim={"combiner": "none"}).model
    first_class = {
        name: float(np.exp(logits[0, 0])) for name, logits in PooledLogits.of(model, heads).by_head().items()
    }
    alone = {"map-1": 0.6, "map-2": 0.1, "map-3": 0.7, "map-4": 0.5}
    assert first_class == pytest.approx(
        alone | {"top-1": 0.1, "top-2": 0.4, "top-3": 1.4 / 3, "top-4": 0.475, "all": 0.475}
    )
