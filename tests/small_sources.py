"""Small problems and candidates that the tests of faults and of fairness share."""

from sources import elementwise, problem

SMALL = "rows, cols = 4, 200"
BACKWARD = f'{SMALL}\ncontract = {{"backward": True}}'
SMALL_RELU, RELU_BACKWARD = problem("x.relu()", top=SMALL), problem("x.relu()", top=BACKWARD)
CACHE = problem(
    "(cache.copy_(x.relu()) + 1)", "torch.rand(rows, cols), torch.rand(rows, cols)", args="x, cache", top=SMALL
)
KEYS = problem("{'a': x.relu(), 'b': -x}", top=SMALL)


def two(source, name="z"):
    return source.replace("(self, x)", f"(self, x, {name})")


def relu_with(save="ctx.mask = x > 0", gradient="dy.where(ctx.mask, 0)", before="pass"):
    function = f"""
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                {save}
                return apply(x, torch.empty_like(x))

            @staticmethod
            def backward(ctx, dy):
                return {gradient}
    """
    return elementwise(top=function, before=before, launch="y = Function.apply(x)")


def tuned(grid):
    configs = (
        '@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 256})], key=["n"])\n@triton.jit'
    )
    return elementwise(launch=f"kernel[{grid}](x, y, x.numel())").replace("@triton.jit", configs)
