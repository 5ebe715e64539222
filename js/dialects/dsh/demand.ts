// Hooks cost a round trip on every call and need a grant, so each is set only while it is needed.

type Release = () => void;

/** Starts something for its first holder, and stops it after its last. */
export class Demand {
  readonly #start: () => Release[];
  #holders = 0;
  #stops: Release[] = [];

  constructor(start: () => Release[]) {
    this.#start = start;
  }

  get isHeld(): boolean {
    return this.#holders > 0;
  }

  /** Gives a function that lets go, to be called once. */
  hold(): Release {
    if (this.#holders++ === 0) this.#stops = this.#start();
    return () => {
      if (--this.#holders === 0) for (const stop of this.#stops) stop();
    };
  }
}
