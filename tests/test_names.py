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
