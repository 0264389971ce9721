import itertools

import pytest
from torch import nn

import nas_surrogate as ns
from nas_surrogate.latency.probes import N_PROBES, built_in_probes
from nas_surrogate.latency.terms import CHANNEL_BLOCKS, DEFAULT_MS, Int8TermCounter, TermCounter


def terms(shape, *layers, block=8, counter=TermCounter):
    return counter(block).count(ns.extract_features(nn.Sequential(*layers), shape).calls)


@pytest.mark.parametrize(("block", "n_in", "n_out"), [(1, 20, 33), (8, 24, 40), (16, 32, 48)])
def test_channels_are_padded_to_whole_blocks(block, n_in, n_out):
    counted = terms((20, 6, 6), nn.Conv2d(20, 33, 3), block=block)
    assert counted["conv_macs"] == pytest.approx(n_in * n_out * 3 * 3 * 4 * 4)


def test_channels_that_fit_no_block_take_the_plain_kernel():
    counted = terms((18, 6, 6), nn.Conv2d(18, 32, 3))
    assert counted["unblocked_macs"] == 18 * 32 * 9 * 16
    assert counted["unblocked_columns"] == 18 * 9 * 16
    assert not {"conv_macs", "reordered_elements"} & counted.keys()


@pytest.mark.parametrize(("block", "term"), [(8, "conv_macs"), (16, "unblocked_macs")])
def test_groups_must_be_whole_blocks(block, term):
    assert terms((32, 6, 6), nn.Conv2d(32, 32, 3, groups=4), block=block)[term] == 8 * 32 * 9 * 16


def test_normalisation_and_relu_after_a_convolution_are_free():
    conv = nn.Conv2d(8, 8, 3)
    assert terms((8, 6, 6), conv, nn.BatchNorm2d(8), nn.ReLU()) == terms((8, 6, 6), conv)
    before = terms((8, 6, 6), nn.BatchNorm2d(8), nn.ReLU(), conv)
    assert before["batch_norm_elements"] == before["simple_elements"] == 8 * 6 * 6


def test_an_operator_that_needs_the_plain_layout_costs_two_reorders():
    def reordered(activation):
        layers = nn.Conv2d(8, 8, 1), activation, nn.Conv2d(8, 8, 1)
        return terms((8, 6, 6), *layers)["reordered_elements"]

    assert reordered(nn.ELU()) - reordered(nn.SiLU()) == 2 * 8 * 6 * 6


def test_a_linear_layer_is_priced_by_whether_it_reuses_its_weights():
    assert terms((10,), nn.Linear(10, 4))["vector_macs"] == 40
    assert terms((5, 10), nn.Linear(10, 4))["linear_macs"] == 200


def test_the_probes_run_repeat_and_use_every_priced_term():
    features = [ns.extract_features(*probe) for probe in built_in_probes()]
    assert len(features) == N_PROBES and not any(one.uncounted for one in features)
    again = [ns.extract_features(*probe) for probe in itertools.islice(built_in_probes(), 5)]
    assert again == features[:5]
    for precision, counter in (("fp32", TermCounter), ("int8", Int8TermCounter)):
        counts = [counter(block).count(one.calls) for one in features for block in CHANNEL_BLOCKS]
        assert set().union(*counts) == DEFAULT_MS[precision].keys() - {"other_elements"}


def test_integer_kernels_pay_for_the_channels_left_over():
    counted = terms((20, 6, 6), nn.Conv2d(20, 35, 3), nn.ReLU6(), block=16, counter=Int8TermCounter)
    assert counted["conv_macs"] == 20 * 48 * 9 * 16
    assert (counted["ragged_output_rows"], counted["tail_outputs"]) == (16, 3 * 16)
    assert "other_calls" not in counted


@pytest.mark.parametrize(
    ("layer", "ragged"),
    [
        (nn.Conv2d(20, 36, 1), {}),
        (nn.Conv2d(20, 35, 1), {"ragged_conv_macs": 20 * 35}),
        (nn.Conv2d(19, 36, 1), {"ragged_conv_macs": 19 * 36}),
        (nn.Conv2d(32, 32, 1, groups=32), {}),
        (nn.Conv2d(24, 24, 1, groups=24), {"ragged_depthwise_macs": 24}),
    ],
)
def test_all_of_a_convolution_is_slower_if_its_channels_miss_the_quickest_kernel(layer, ragged):
    counted = terms((layer.in_channels, 1, 1), layer, block=16, counter=Int8TermCounter)
    assert {k: n for k, n in counted.items() if "ragged" in k and "macs" in k} == ragged


@pytest.mark.parametrize(
    ("after", "planar"),
    [
        ([nn.ReLU(), nn.MaxPool2d(2)], {}),
        ([nn.SiLU(), nn.MaxPool2d(2)], {"planar_pool_reads": 8 * 16}),
        ([nn.AvgPool2d(2)], {"planar_average_pool_outputs": 8 * 4}),
        ([nn.SiLU(), nn.AvgPool2d(2), nn.Conv2d(8, 8, 1)], {}),
    ],
)
def test_integer_pooling_after_the_last_convolution_is_planar(after, planar):
    counted = terms((3, 6, 6), nn.Conv2d(3, 8, 3), *after, counter=Int8TermCounter)
    assert {name: n for name, n in counted.items() if "planar" in name} == planar
