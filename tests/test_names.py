import pytest

from nas_surrogate import names


@pytest.mark.parametrize(
    ("role", "spellings"),
    [
        ("lr", ["lr", "LR", "learning rate", "learningRate", "init_lr", "initLR", "mlp__eta"]),
        ("lr", ["optimizer.lr", "optim/lr", "Base-Learning-Rate", "params_lr", "lr0"]),
        ("batch", ["bs", "BatchSize", "per_device_train_batch_size", "params_batch_size"]),
        ("momentum", ["momentum", "sgd_momentum", "optimizer.momentum"]),
        ("dropout", ["dropout_l0", "p_drop", "fc_dropout", "drop_rate", "DropOut", "dropout.p"]),
        ("optimizer", ["opt", "Optimiser", "optimizer_name", "optimizer.name"]),
        ("weight_decay", ["wd", "weightDecay", "optimizer.weight_decay", "L2"]),
        ("epochs", ["epochs", "n_epochs", "num_train_epochs", "trainer.max_epochs", "max_epoch"]),
        (None, ["lr_decay", "batch_norm", "log2_batch", "bn_momentum", "eval_batch_size", "color"]),
        (None, ["epoch", "warmup_epochs", "log_lr", "scheduler.min_lr", "use_dropout", ""]),
        (None, ["nn_dropout_count", "dropout_type"]),
    ],
)
def test_roles(role, spellings):
    assert {name: names.role_of(name) for name in spellings} == dict.fromkeys(spellings, role)


@pytest.mark.parametrize(
    "spellings",
    [
        ["scheduler_min_lr", "cosineFinalLR", "sched_warmup_lr", "warm_up_lr", "auto_lr"],
        ["dropout_keep_prob", "keep_dropout", "head_use_dropout", "mc_dropout_samples"],
        ["freeze_layers", "num_frozen_layers", "model.unfreeze_blocks", "stochastic_depth"],
        ["beam_width", "image_width", "bit_width", "log2_hidden", "no_weight_decay"],
    ],
)
def test_a_name_that_only_ends_like_a_usual_one_has_no_role(spellings):
    assert {name: names.effect_of(name) for name in spellings} == dict.fromkeys(spellings)


def test_a_qualified_name_of_the_same_quantity_keeps_its_role():
    roles = {
        "max_lr": "lr",
        "final_dropout": "dropout",
        "input_dropout": "dropout",
        "encoder_layers": "depth",
        "use_bn": "norm",
        "lr_schedule": "annealing",
    }
    assert {name: names.effect_of(name) for name in roles} == roles


def test_the_very_name_of_a_role_comes_before_other_spellings():
    assert names.name_for("lr", ["width", "head_lr", "lr"]) == "lr"
    assert names.name_for("lr", ["width", "head_lr", "init_lr"]) == "head_lr"
    assert names.name_for("lr", ["backbone_lr", "learning_rate"]) == "learning_rate"
    assert names.name_for("lr", ["width"]) is None


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("params (M)", ("nn_total_params", 1e6)),
        ("true_macs", ("true_macs", None)),
        ("GFLOPs", ("nn_flops", 1e9)),
        ("params_lr", None),
    ],
)
def test_counts(name, count):
    assert names.count_of(name) == count
