width: {_type: choice, _value: [4, 8, 16, 32, 64]}
n_convs: {_type: randint, _value: [1, 4]}
lr: {_type: loguniform, _value: [0.0001, 0.3]}
batch_size: {_type: choice, _value: [16, 32, 64]}
