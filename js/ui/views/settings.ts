// A plugin's settings. The server masks each secret, so a secret can be replaced but not read.

import { ask } from "../api.ts";
import { empty, fill, h, isFields, messageOf, parseJson, textOf, toast } from "../dom.ts";
import { booleanField, choiceField, type Field, labelled, numberField } from "../form.ts";
import { jsonView } from "../render/text.ts";
import { news } from "../store.ts";
import type { Fields, Plugin, Setting } from "../types.ts";

export const MASK = "***";

function secretField(isSet: boolean): Field {
  const placeholder = isSet ? "Stored. Type to replace it" : "Not set";
  const element = h("input", { type: "password", autocomplete: "new-password", placeholder });
  return { element, read: () => element.value || undefined };
}

function fieldOf({ type, options }: Setting, value: unknown): Field {
  if (type === "secret" || value === MASK) return secretField(value === MASK);
  if (type === "number") return numberField(value);
  if (type === "boolean") return booleanField(value, true);
  if (type === "select") {
    const choices = options.map((option) => (isFields(option) ? option : { value: option }));
    const named = choices.map(({ label, value }) => ({ label: textOf(label ?? value), value }));
    return choiceField(named, value);
  }
  const element = h("input", { value: textOf(value ?? ""), spellcheck: false });
  // A list stays a list, although its manifest has no type for one.
  const isStructured = typeof value === "object" && value !== null;
  return {
    element,
    read: () => (isStructured ? (parseJson(element.value) ?? element.value) : element.value) || undefined,
  };
}

export function settingsView(plugin: Plugin, signal: AbortSignal): HTMLElement {
  const form = h("form.stack");
  let isEdited = false;
  let shown: Fields | undefined;
  form.oninput = () => {
    isEdited = true;
  };

  async function save(changes: Fields): Promise<void> {
    form.inert = true;
    try {
      const values = await ask<Fields>("configure", { plugin: plugin.name, changes });
      const isOverridden = (key: string): boolean =>
        changes[key] !== null && values[key] !== MASK && textOf(values[key]) !== textOf(changes[key]);
      const overridden = Object.keys(changes).filter(isOverridden);
      const note = overridden.length > 0 ? `--config overrides ${overridden.join(", ")} for this run.` : "";
      toast("good", "Settings saved", note);
      show(values);
    } catch (error) {
      toast("bad", "The settings are not in effect", messageOf(error));
    }
    form.inert = false;
  }

  function show(values: Fields): void {
    const rows = plugin.settings.map((setting) => {
      const field = fieldOf(setting, values[setting.key]);
      const element = labelled(field.element, { ...setting, hint: setting.label === setting.key ? "" : setting.key });
      if (values[setting.key] === MASK) {
        const onclick = (): Promise<void> => save({ [setting.key]: null });
        element.append(h("button.link", { type: "button", onclick }, `Remove ${setting.label}`));
      }
      return { setting, field, element, before: textOf(field.read()) };
    });
    const sections = [...Map.groupBy(rows, ({ setting }) => setting.section)].map(([title, members]) =>
      h("section.card", {}, title && h("h2", {}, title), ...members.map(({ element }) => element)),
    );
    const others = Object.entries(values).filter(([key]) => !plugin.settings.some((setting) => setting.key === key));
    const advice = ["Change these with ", h("code", {}, "plugcell config"), "."];
    const note = h("span.muted", {}, "Saving reloads the plugin.");
    fill(
      form,
      ...sections,
      rows.length > 0 && h("div.row", {}, h("button.primary", { type: "submit" }, "Save"), note),
      others.length > 0 &&
        h(
          "section.card",
          {},
          h("h2", {}, "Other values"),
          h("p.muted", {}, ...advice),
          jsonView(Object.fromEntries(others)),
        ),
      rows.length + others.length === 0 && empty("It has no settings", "A manifest describes them under ui.settings."),
    );
    [shown, isEdited] = [values, false];
    form.onsubmit = (event) => {
      event.preventDefault();
      const changed = rows.filter(({ field, before }) => textOf(field.read()) !== before);
      if (changed.length === 0) return toast("info", "Nothing has changed");
      void save(Object.fromEntries(changed.map(({ setting, field }) => [setting.key, field.read() ?? null])));
    };
  }

  const load = (): Promise<void> =>
    ask<Fields>("settings", { plugin: plugin.name }).then(
      (values) => (isEdited || textOf(values) === textOf(shown) ? undefined : show(values)),
      (error) => fill(form, empty("Its settings cannot be read", messageOf(error))),
    );
  news.onChange((events) => {
    if (events.some((event) => event.event === "changed" && event.plugin === plugin.name)) void load();
  }, signal);
  void load();
  return form;
}
