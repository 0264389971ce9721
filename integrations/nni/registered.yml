# nnictl algo register --meta algorithms.yml
# nnictl create --config registered.yml
experimentName: digits
searchSpaceFile: search_space.yml
trialCommand: python trial.py
trialConcurrency: 1
maxTrialNumber: 20
trainingService:
  platform: local

tuner:
  name: SurrogateTuner
  classArgs:
    seed: 0
    optimize_mode: maximize
    build_model: trial:build_model
    input_shape: [1, 8, 8]
    constraints:
      - max_macs: 300000

assessor:
  name: Surrogate
  classArgs:
    optimize_mode: maximize
    max_steps: 8
