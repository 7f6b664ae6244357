"""How the scripts show a figure beside its target."""


def against(value, target, *, at_most=False):
    met = value <= target if at_most else value >= target
    return f"{value:.3f} (target {'<=' if at_most else '>='} {target}: {'met' if met else 'MISS'})"
