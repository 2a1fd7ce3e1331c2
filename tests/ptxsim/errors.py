"""What a simulation can end in."""


class Finding(Exception):
    """The kernel did something that hangs, faults or is undefined on hardware."""


class Deadlock(Finding):
    """No warp can move, and no asynchronous work is left to complete."""


class BadAddress(Finding):
    """An access out of bounds or misaligned, or to a CTA that is gone."""


class Uninitialised(Finding):
    """A read of shared or tensor memory that nothing wrote."""


class Race(Finding):
    """Two accesses to one place, one of them a write, that nothing orders."""


class MissingFence(Race):
    """Two accesses that the threads order, but without the fence or wait that the ISA asks for."""


class TransactionCount(Finding):
    """An mbarrier was told to expect other bytes than it got."""


class Forbidden(Finding):
    """An operand, shape, count or sequence that the ISA does not allow."""


class Trap(Finding):
    """The kernel gave up."""


class Unsupported(Exception):
    """The simulator has no model for this. Never a verdict on the kernel."""


class TooLarge(Unsupported):
    """The problem is past the size that is worth simulating."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise Forbidden(rule)
