// A session's turns as the page shows them: a continued reply takes the place of the one that was cut.

export class Tree {
  #turns = new Map();

  constructor(stored = []) {
    for (const turn of stored) {
      const cut = turn.resumes && this.#turns.get(turn.parent);
      const messages = turn.prompt == null ? turn.messages : [{ role: "user", content: String(turn.prompt) }];
      this.#turns.set(turn.rid, { ...turn, messages: cut ? cut.messages : messages, parent: (cut || turn).parent });
    }
    const builtOn = new Set([...this.#turns.values()].map((turn) => turn.parent));
    for (const { resumes, parent, offset } of stored) {
      if (resumes && !offset && !builtOn.has(parent)) this.#turns.delete(parent);
    }
  }

  has(rid) {
    return this.#turns.has(rid);
  }

  /** From the first turn to this one. */
  path(rid) {
    const path = [];
    for (let turn = this.#turns.get(rid); turn; turn = this.#turns.get(turn.parent)) {
      path.unshift({ ...turn, reply: path[0]?.parent_reply ?? turn.reply });
    }
    return path;
  }

  /** Oldest first. The first turns have the parent null. */
  children(rid) {
    return [...this.#turns.values()].filter((turn) => turn.parent === rid);
  }

  /** Where the branch through this turn ends, taking the newest way at each fork. */
  end(rid) {
    const child = this.children(rid).at(-1);
    return child ? this.end(child.rid) : rid;
  }
}
