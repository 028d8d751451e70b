// Repeats a task while the page is visible, never two at once.

const INTERVAL_MS = 1500;

export class Poller {
  #task;
  #timer;
  #round;

  // `task` takes a signal, which is aborted once its result is no longer wanted.
  constructor(task) {
    this.#task = task;
    document.addEventListener("visibilitychange", () => this.now());
  }

  async now() {
    clearTimeout(this.#timer);
    this.#round?.abort();
    if (document.hidden) return;
    this.#round = new AbortController();
    const { signal } = this.#round;
    try {
      await this.#task(signal);
    } finally {
      if (!signal.aborted) this.#timer = setTimeout(() => this.now(), INTERVAL_MS);
    }
  }
}
