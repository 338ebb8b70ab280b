// A session's turns as the page shows them: a continued reply replaces the unfinished one.

export class Tree {
  #turns = new Map();
  #replaced = new Map(); // From a continued turn's rid to its continuation's.

  /** Each turn gains `parts`, the stored turns that wrote its reply. */
  constructor(stored = []) {
    this.stored = stored;
    for (const turn of stored) {
      const resumed = turn.resumes && this.#turns.get(turn.parent);
      const own = turn.prompt == null ? turn.messages : [{ role: "user", content: String(turn.prompt) }];
      const parts = resumed && !turn.offset ? [...resumed.parts, turn] : [turn];
      this.#turns.set(turn.rid, { ...turn, parts, messages: resumed ? resumed.messages : own, parent: (resumed || turn).parent });
    }
    const parents = new Set([...this.#turns.values()].map((turn) => turn.parent));
    for (const { rid, resumes, parent, offset } of stored) {
      if (resumes && !offset && !parents.has(parent) && this.#turns.delete(parent)) this.#replaced.set(parent, rid);
    }
  }

  has(rid) {
    return Boolean(this.get(rid));
  }

  /** Returns this turn or the one that replaced it, or else undefined. */
  get(rid) {
    return this.#replaced.has(rid) ? this.get(this.#replaced.get(rid)) : this.#turns.get(rid);
  }

  /** Returns the turns from the first one to this one. */
  path(rid) {
    const path = [];
    for (let turn = this.get(rid); turn; turn = this.get(turn.parent)) {
      path.unshift({ ...turn, reply: path[0]?.parent_reply ?? turn.reply });
    }
    return path;
  }

  /** Returns the oldest first. A `rid` of null gives the root turns. */
  children(rid) {
    return [...this.#turns.values()].filter((turn) => turn.parent === rid);
  }

  /** Returns the last turn of this branch, following the newest child at each step. */
  end(rid) {
    const child = this.children(rid).at(-1);
    return child ? this.end(child.rid) : rid;
  }
}
