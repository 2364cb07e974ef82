"""The base class of reports: it combines sections into a page, a text summary and an output directory."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from farfold import __version__
from farfold.execution.destination import claimed
from farfold.execution.version import compute_code_version
from farfold.io.location import Location, Source, resolve_output
from farfold.io.manifest import RESULTS
from farfold.io.output_directory import OutputDirectory
from farfold.plotting.notebook import wrap_in_iframe
from farfold.report.page import render_page
from farfold.report.references import list_cited_references
from farfold.report.section import FIGURE_FORMATS, FigureBlock, Finding, Section, format_figure_path
from farfold.report.text import RESULTS_FORMAT, encode_csv, encode_json, format_summary
from farfold.samples.samples import Samples

PAGE_FILE = "report.html"
STUDY_FILE = "study.toml"
PREDICTIONS_FILE = "predictions.parquet"


class PageHeading(NamedTuple):
    title: str
    subtitle: str


class Document(ABC):
    """A report that consists of sections."""

    fingerprint: str  # a digest of the inputs and settings

    @property
    @abstractmethod
    def samples(self) -> Samples:
        """The samples that the report is about."""

    @property
    @abstractmethod
    def sections(self) -> list[Section]:
        """The sections of the page, in order."""

    @abstractmethod
    def _build_heading(self) -> PageHeading: ...

    def _build_extra_files(self, directory: Location) -> dict[str, bytes]:
        """Return the files that belong to no section, by name. `directory` is where they will be saved."""
        return {}

    @property
    def input_files(self) -> list[Path]:
        """The user's files, which no result may replace."""
        return self.samples.input_files

    @property
    def headline(self) -> str:
        """The main result, after any warning that qualifies it."""
        sentences = [section.warning for section in self.sections]
        sentences += [section.headline for section in self.sections]
        return " ".join(filter(None, sentences))

    @property
    def findings(self) -> list[Finding]:
        """The questions that the report addresses, with their answers."""
        return [finding for section in self.sections for finding in section.findings]

    @property
    def notes(self) -> list[str]:
        """The caveats on the data and the results, without duplicates."""
        section_notes = [note for section in self.sections for note in section.notes]
        return list(dict.fromkeys([*self.samples.notes, *section_notes]))

    @property
    def methods(self) -> str:
        """A methods paragraph that describes this run."""
        return " ".join(section.methods for section in self.sections if section.methods)

    @property
    def pictures(self) -> dict[str, FigureBlock]:
        """The figures by name. Call `draw()` on one to get a Matplotlib figure."""
        blocks = [block for section in self.sections for block in section.blocks]
        return {block.name: block for block in blocks if isinstance(block, FigureBlock)}

    def _format_summary(self, score_table: str) -> str:
        return format_summary(self.headline, self.findings, score_table, self.notes)

    def _render_page(self, svg_figures: dict[str, bytes]) -> str:
        heading = self._build_heading()
        return render_page(
            svg_figures,
            title=heading.title,
            subtitle=heading.subtitle,
            headline=self.headline,
            findings=self.findings,
            notes=self.notes,
            sections=self.sections,
            methods=self.methods,
            references=list_cited_references(self.methods),
        )

    def _repr_html_(self) -> str:
        from farfold.plotting.style import render_figure

        svg_figures = {name: render_figure(block.draw(), "svg") for name, block in self.pictures.items()}
        return wrap_in_iframe(self._render_page(svg_figures))

    def _encode_manifest(self) -> bytes:
        manifest = {
            "format": RESULTS_FORMAT,
            "farfold": __version__,
            "code": compute_code_version(),
            "study": self.fingerprint,
            "headline": self.headline,
            "findings": [finding._asdict() for finding in self.findings],
            "notes": self.notes,
            "methods": self.methods,
        }
        for section in self.sections:
            manifest |= section.manifest_entries
        return encode_json(manifest)

    def build_files(self, out: Source) -> dict[str, bytes]:
        """Return the content of every output file, by name. Paths in study.toml are relative to `out`."""
        from farfold.plotting.style import freeze_layout, render_figure

        files: dict[str, bytes] = {}
        for name, block in self.pictures.items():
            figure = freeze_layout(block.draw())
            for figure_format in FIGURE_FORMATS:
                files[format_figure_path(name, figure_format)] = render_figure(figure, figure_format)
        svg_figures = {name: files[format_figure_path(name, "svg")] for name in self.pictures}
        files[PAGE_FILE] = self._render_page(svg_figures).encode()
        for section in self.sections:
            files |= {f"{name}.csv": encode_csv(table) for name, table in section.tables.items()}
        files |= self._build_extra_files(resolve_output(out))
        files[RESULTS] = self._encode_manifest()
        return files

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the page, the tables and the figures to a directory.

        Parameters
        ----------
        out : path or URL
            The output directory. It is created if it does not exist.
        overwrite : bool, default False
            Whether to accept a directory that holds other files or another study. Even then, only files that farfold
            wrote are replaced.

        Returns
        -------
        Path
            The path of report.html. If `out` is a URL, it is the path of a local copy.
        """
        with claimed(out, overwrite, self.input_files) as output:
            output.validate(RESULTS, self.fingerprint, [])
            return self.write(output)

    def write(self, output: OutputDirectory) -> Path:
        """Commit the files to `output`, which the caller has locked and validated, and return the page's path."""
        files = self.build_files(output.location)
        if output.is_input(STUDY_FILE):
            files.pop(STUDY_FILE, None)  # the file that is being run already repeats the study
        with output.stage(RESULTS) as staging_directory:
            for name, content in files.items():
                (staging_directory / name).parent.mkdir(exist_ok=True)
                (staging_directory / name).write_bytes(content)
        return output.local_directory / PAGE_FILE
