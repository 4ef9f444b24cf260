"""The same as `kcontract train`."""

from kernel_contract.trainers.grpo import parse, train

if __name__ == "__main__":
    train(parse(None))
