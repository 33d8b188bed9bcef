"""A window that shows frames at a steady rate."""

import os
import time

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

SHORTEST_SIDE = 600  # Smaller frames are enlarged by a whole factor.
CATCH_UP_SECONDS = 0.25  # A short delay is made up, but a long stall is not.
INVISIBLE_DRIVERS = ("offscreen", "dummy")  # SDL falls back to these.


def display_available() -> bool:
    """Return whether a visible window can be opened."""
    if os.name == "posix" and os.uname().sysname == "Linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        return False  # Asking SDL would print its failed attempts.
    try:
        pygame.display.init()
        return pygame.display.get_driver() not in INVISIBLE_DRIVERS
    except pygame.error:
        return False
    finally:
        pygame.display.quit()


class Window:
    """A pygame window, opened at the first frame. `dismissed` is set once the user closes it or presses Escape."""

    def __init__(self, title: str, fps: float) -> None:
        self.dismissed = False
        self._title = title
        self._period = 1 / fps
        self._surface: pygame.Surface | None = None
        self._due = 0.0

    def show(self, frame: np.ndarray) -> None:
        """Show a frame, uint8 [height, width, 3], after sleeping until it is due."""
        height, width = frame.shape[:2]
        if self._surface is None:
            factor = -(-SHORTEST_SIDE // min(height, width))
            pygame.display.init()
            pygame.display.set_caption(self._title)
            self._surface = pygame.display.set_mode((width * factor, height * factor), pygame.RESIZABLE)
            self._due = time.monotonic()
        picture = pygame.image.frombuffer(np.ascontiguousarray(frame).data, (width, height), "RGB")
        self._surface.blit(pygame.transform.scale(picture, self._surface.get_size()), (0, 0))

        now = time.monotonic()
        self._due = max(self._due + self._period, now - CATCH_UP_SECONDS)
        time.sleep(max(0.0, self._due - now))
        pygame.display.flip()
        for event in pygame.event.get():
            self.dismissed |= event.type == pygame.QUIT or (
                event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
            )

    def close(self) -> None:
        pygame.display.quit()
