"""What may be asked of a run from outside. The trainer serves it between two updates."""


class StopRequest:
    received: object = None  # if set, save and stop
    save_requested = False  # save and keep training
