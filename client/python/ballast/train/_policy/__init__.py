"""The rules of a step, with no tensors.

worker/trainer/policy has the same, file for file, and tests/step_rules.json holds both to them.
"""
