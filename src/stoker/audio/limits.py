"""What an audio file may hold."""

from stoker.errors import RequestError

MAX_SECONDS = 8 * 3600
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
MAX_FORMAT_CHANGES = 100  # Each needs a new resampling filter.
MAX_AMPLITUDE = 2.0**32  # Some programs store floats at the scale of integers.


def refusal(problem: str) -> RequestError:
    return RequestError(f"the audio file {problem}", param="file")


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise refusal(f"is longer than the limit of {MAX_SECONDS / 3600:g} hours; split it")


def check_format(rate: int, channels: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise refusal(f"has a sample rate of {rate:,} Hz, which is not between {MIN_RATE:,} and {MAX_RATE:,}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise refusal(f"has {channels} channels, which is not between 1 and {MAX_CHANNELS}")
