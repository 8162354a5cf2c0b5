"""The first release's names. Programs written against it keep working, and today's code never uses these.

Each top-level file ends by calling `keep_old_names`. An old name is then looked up in OLD_NAMES when
it is asked for, which says where it went, or wraps a function whose arguments have changed.
Setting a name that only moved sets it in its new home, so a program's replacement is still called.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from plaintrain.renaming import Namespace, OldNames, add_old_members, new

# A token cache notes the digest of the `documents` that read it. Today's reads as the release's did.
SAME_READERS = {"6e905dd8da172e6f2f577a58e34c596c": "1e191f2d609268b2ddbd67e969c8501e"}


# For each top-level file: its old names by their new module, where `.` is the file itself.
# `old=new` was renamed as well. Those whose arguments changed are under "Wrappers".
OLD_NAMES: dict[str, dict[str, str]] = {
    "kernels": {
        ".": """
            attention_by_matmuls=plain_attention attention_forward_twin=attention_forward_reference
            attention_backward_twin=attention_backward_reference
            cross_entropy_twin=cross_entropy_reference gram_twin=gram_reference
        """,
        "backends": "switched_off allowed can_run_triton noise_like sdpa_wastes_bf16",
        "layers": "group LayerNorm RMSNorm TransposedLinear",
        "lora": "LoRA adapters_off",
        "quantized": "NF4 FP4 INT8 DYNAMIC8 encode_blocks decode_blocks dequantize Quantized",
    },
    "dist": {
        ".": "Team=RankGroup Slot=ParamState Split=SequenceShards split_row=shard_sequence deal=shard_batch",
        "building": "M LAYERS on_meta",
        "caching": "FORMAT_VERSION digest stamp flush atomic cached content_hash",
        "checkpoints": """
            checkpoints checksum Damaged checked_state newest_whole_checkpoint publish stored_flags
            remember_flags
        """,
        "cli": """
            number count positive amount fraction boolean Parser apply_switch unused warn_unused
            fill_defaults
        """,
        "compiling": "blocks_to_recompute should_compile",
        "decoding": """
            MOST_PIXELS decoding check_pixels open_picture picture_size read_picture open_video
            video_length read_frames
        """,
        "forks": "say_done from_here",
        "lora": "adapter_config ends_with matching_layers add_adapters in_adapter",
        "messages": "entrypoint is_out_of_memory is_first_rank say is_watched PlainLines",
        "metrics": "PEAK_BF16_FLOPS peak_flops Metrics profile_table",
        "order": "generator shuffled prefetch my_share",
        "parameters": """
            load_weights make_room left_over stored_value first_adapter_value assign
            parameters save_model peft_name save_merged
        """,
        "pickles": "ArraysOnly unpickle",
        "pipelines": "Stage check_pipeline_flags plan_stages place_stages relay Pipeline",
        "planner": "Layout Tally=MemoryTracker operator_cost candidate_layouts layout_flags waiting",
        "ranks": """
            choose_device=take_device set_switches ring_size sequence_size check_layout join
            name_this_attempt keep_freed_memory
        """,
        "reading": """
            LONGEST_LINE DEEPEST_NESTING read_text read_lines parse_json nesting read_json write_json Skips
            media_path
        """,
        "rows": "read_rows",
        "shared_flags": "add_team_flags optimizer_name dtype_name check_shared_flags",
        "sources": "MODEL_FILES find_folder Source open_model lasting_name stored_adapter read_weights",
        "tensor_files": "Weights read_tensors write_cached write_tensors my_rows",
    },
    "train_gpt2": {
        "benchmarks": "WIKITEXT_SPACING",
        "corpus": """
            TOKEN_FORMATS MARKUP find_files files_in format_of is_tokens knows_nanogpt choose_files
            is_binary demo_files
        """,
        "gpt2_files": "HF_FIELDS HF_FIXED config_to_hf export identity",
        "gpt2_flags": "add_graphcore_flags held_out_size",
        "token_cache": "whole_words",
        "token_formats": """
            sibling map_tokens map_megatron checked_ids read_pickle masked_crc read_tfrecord example_ids
        """,
        "vocabularies": """
            END_OF_TEXT stored_vocabulary byte_vocabulary byte_level char_tokenizer nanogpt_vocabulary
        """,
    },
    "train_vlm": {
        ".": "plan_rows=plan_packs",
        "conversations": """
            ROLES Slot=Placeholder places_of messages_of parse_part media_of prompt_turns is_answer
            fill_slots=fill_placeholders with_answer without_answer
        """,
        "decoding": "PICTURES VIDEOS",
        "features": "Sight=ImageFeatures backward_once",
        "mixtures": "Subset select chosen_rows",
        "rewards": "exact_reward format_reward",
        "sample_cache": """
            FACTS SHAPING facts_of Rows=Packs to_json from_json media_stamp SampleFile try_reading
            cached_samples read_samples open_data
        """,
        "tiling": "fit load_tiles",
        "vlm_files": """
            FULL_PRECISION PROCESSOR_FILES stretch_context open_source export open_reference
            needs_reference identity
        """,
        "vlm_flags": "add_upstream_flags check_flags name_unused_flags follow_upstream choose_defaults example_flags",
        "vlm_parts": "LORA_TARGETS PARTS part_of rate_of is_tuned describe",
    },
    "train_cogvideox": {
        "clip_lists": "LARGEST_LIST read_npz",
        "clips": "probe_video",
        "cogvideox_files": """
            LORA_TARGETS WEIGHT_FILES REMEMBERED transformer_config prefixed open_pipeline add_checkpoint
            read_torch_file read_lora_config plan_adapter export identity
        """,
        "cogvideox_flags": "resolution sampling_type choose_defaults check_model example_flags",
        "decoding": "first_frame write_video",
        "frozen": "load_frozen load_vae load_t5",
        "pickles": "ArraysOnly",
        "pose_files": "numbers read_pose_file",
        "t5": "T5 text_tokenizer",
        "vae": """
            vae_config CausalConv stretch GroupNorm LatentNorm Resnet level each_frame Encoder Decoder fade
        """,
    },
}

OLD_IMPORTS = {  # `from dist import *` brought these along too, as `module` or `module:name`
    "kernels": "contextlib importlib warnings torch:nn",
    "dist": """
        argparse bisect codecs ctypes difflib fcntl hashlib importlib io json pickle pickletools platform
        re shlex shutil signal sys sysconfig tempfile threading time unicodedata weakref zlib tqdm:tqdm
        collections:Counter collections.abc:Mapping concurrent.futures:ThreadPoolExecutor
        contextlib:ExitStack typing:ClassVar typing:NamedTuple typing:NoReturn typing:TextIO
        safetensors:SafetensorError safetensors:safe_open safetensors.torch:save
        torch.distributed.device_mesh:init_device_mesh torch.utils._python_dispatch:TorchDispatchMode
        torch.nn.modules.module:register_module_parameter_registration_hook
    """,
    "train_gpt2": """
        glob inspect itertools struct sysconfig contextlib:AbstractContextManager
        tokenizers:Tokenizer tokenizers:decoders tokenizers:models tokenizers:pre_tokenizers
    """,
    "train_vlm": """
        argparse base64 hashlib json os random runpy shutil sys time zlib collections.abc:Iterator
        fractions:Fraction types:SimpleNamespace urllib.parse:unquote PIL.Image: tokenizers:Tokenizer
    """,
    "train_cogvideox": """
        dataclasses itertools json mimetypes zipfile collections.abc:Iterator types:SimpleNamespace
        PIL.Image:
    """,
}

OLD_MEMBERS = {  # of classes that each file has, as `old=new`
    "dist": {
        "Mesh": "teams=dp_size team_number=dp_rank sum_teams=sum_dp",
        "Gradients": "finish=all_reduce",
        "Optimizer": "slots=param_states",
        "Run": "clock=lap.start clock_step=lap.first_step recent_tokens=lap.tokens recent_flops=lap.flops",
    },
    "train_vlm": {"Loader": "rows=packs sight=images", "Reference": "sight=images"},
}


# ---- Wrappers ------------------------------------------------------------------------------------


def kernels_wrappers(kernels: Any) -> dict[str, Any]:
    def sample_tokens(logits: Any, temperature: float, top_k: int, generator: Any) -> list[int]:
        if temperature == 0:
            return logits.argmax(1).tolist()
        best, ids = logits.float().topk(min(top_k or logits.shape[1], logits.shape[1]))
        drawn = (best / temperature).softmax(1).cpu().multinomial(1, generator=generator)
        return ids.gather(1, drawn.to(ids.device))[:, 0].tolist()

    def sample_token(logits: Any, temperature: float, top_k: int, generator: Any) -> int:
        return sample_tokens(logits[None], temperature, top_k, generator)[0]

    def pick(kernel: Callable, twin: Callable, backend: str, like: Any, trial: Callable, *variant: Any) -> Callable:
        return new.backends.choose(kernel, twin, backend, like, trial, *variant)

    def branch(self: Any, rows: int) -> None:
        self.k = self.k.expand(rows, -1, -1, -1).contiguous()
        self.v = self.v.expand(rows, -1, -1, -1).contiguous()

    return {"sample_tokens": sample_tokens, "sample_token": sample_token, "pick": pick, "KVCache.branch": branch}


def dist_wrappers(dist: Any) -> dict[str, Any]:
    class Rehearsal(new.planner.DryRun):  # type: ignore[name-defined]
        def __init__(self, build: Callable, step: Callable, layout: Any, args: Any, mesh: Any) -> None:
            super().__init__(build, step, layout, args, mesh, prepare=dist.prepare, optimizer=dist.Optimizer)
            self.tally = self.tracker

    def text_encoding(path: Any) -> str:
        telling = (piece for piece in new.reading.pieces_of(path) if not piece.isascii())
        encoding = new.reading.detect_encoding(next(telling, b"") + next(telling, b""), path)
        return "utf-8-sig" if encoding == "utf-8" else encoding

    return {
        "Rehearsal": Rehearsal,
        "text_encoding": text_encoding,
        "Gradients.auto_reduce": auto_reduce_unless_ours(dist.Gradients.backward),
        "add_shared_flags": lambda parser, team=None: new.shared_flags.declare(parser, dist.OPTIMIZERS, team),
        "hold_out": lambda samples, args, cap: new.order.split_off(samples, args.val_fraction, cap, args.training),
        "new_team": lambda ranks, mesh, timeout: mesh.new_group(ranks, timeout),
        "my_team": lambda rows, mesh, timeout: mesh.my_group(rows, timeout),
        "SequenceShards.ranges": property(lambda self: [list(mask[:2]) for mask in self.masks]),
    }


def auto_reduce_unless_ours(our_backward: Callable) -> property:
    """A program's own `backward` counts on the last one reducing. The loop's call then comes too late."""

    def turn(gradients: Any, is_on: bool) -> None:
        is_ours = type(gradients).backward is our_backward
        vars(gradients)["auto_reduce"] = is_on or not is_ours
        if is_on or is_ours:
            return
        their_backward = gradients.backward
        their_all_reduce = gradients.all_reduce
        is_reduced = False

        def backward(loss: Any, last: bool) -> None:
            nonlocal is_reduced
            their_backward(loss, last)
            is_reduced = last

        def all_reduce() -> None:
            nonlocal is_reduced
            if not is_reduced:
                their_all_reduce()
            is_reduced = False

        gradients.backward = backward
        gradients.all_reduce = all_reduce

    return property(lambda gradients: vars(gradients)["auto_reduce"], turn)


def train_gpt2_wrappers(gpt2: Any) -> dict[str, Any]:
    def next_logits(model: Any, unseen: list[int], caches: Any, args: Any, mesh: Any) -> Any:
        return gpt2.logits_after(model, torch.tensor(unseen), caches, args, mesh)[0].cpu()

    def cached_tokens(name: str, files: Any, dtype: str, pieces: Any, args: Any) -> Any:
        return gpt2.token_cache(args).tokens(name, files, dtype, pieces)

    def cached(path: Any, files: Any, build: Callable) -> Any:
        return new.token_cache.TokenCache(path.parent, gpt2.documents, 0).entry(path, files, build)

    def crc_of_byte(value: int) -> int:
        return functools.reduce(lambda x, _: x >> 1 ^ 0x82F63B78 * (x & 1), range(8), value)

    return {
        "check_flags": lambda args: new.gpt2_flags.settle(args, gpt2.PRESETS),
        "open_source": lambda args: new.gpt2_files.open_unless_preset(args, gpt2.PRESETS),
        "char_vocabulary": lambda files, args: gpt2.token_cache(args).characters(files),
        "next_logits": next_logits,
        "cached_tokens": cached_tokens,
        "cached": cached,
        "CRC32C": [crc_of_byte(value) for value in range(256)],
        "proto_fields": proto_fields,
        "varint": varint,
    }


def proto_fields(message: bytes) -> dict[int, list]:
    """A protobuf message's values by field number: integers, or bytes for all else."""
    from google.protobuf import empty_pb2, unknown_fields
    from google.protobuf.message import DecodeError

    try:
        parsed = empty_pb2.Empty.FromString(message)
    except DecodeError as error:
        raise ValueError(str(error)) from error
    fields: dict[int, list] = {}
    found: Any = unknown_fields.UnknownFieldSet(parsed)
    for field in found:
        width = {1: 8, 5: 4}.get(field.wire_type)
        value = field.data.to_bytes(width, "little") if width else field.data
        fields.setdefault(field.field_number, []).append(value)
    return fields


def varint(byte: int, rest: Iterator[int]) -> int:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        byte = next(rest, 128)
    raise ValueError("a number does not end")


def train_vlm_wrappers(vlm: Any) -> dict[str, Any]:
    def choice(args: Any) -> Any:
        return new.tiling.FrameChoice(args.fps, args.max_frames, args.frames_per_clip)

    def flops(config: dict, args: Any, adapted: bool) -> Any:
        return new.vlm_flops.Flops(config, adapted, args.tune_vision_tower)

    def data_folder(args: Any) -> Any:
        return getattr(args, "data_folder", None)

    def plan_video(path: Any, side: int, folder_rate: float, args: Any) -> Any:
        return new.tiling.video_media(path, side, args.video_target_size, folder_rate, choice(args))

    def sample_flops(config: dict, facts: Any, args: Any, adapted: bool) -> Any:
        return flops(config, args, adapted).of_sizes(facts["tokens"], facts["tiles"])

    def draw_answers(
        model: Any, question: Any, count: int, top_k: int, generator: Any, chat: Any, args: Any, mesh: Any
    ) -> list[list[int]]:
        sampling = vlm.sampling_for(chat, args, top_k)
        return vlm.answer_all(model, question._replace(samples=()), count, [generator], sampling, mesh)

    def generate(model: Any, question: Any, chat: Any, sight: Any, args: Any, mesh: Any) -> str:
        return vlm.answer_question(model, question, chat, sight, args, mesh)

    def locate(name: Any, folder: Any, args: Any) -> Any:
        return new.conversations.find_file(name, folder, args.cache_dir, from_data=args.prompt is None)

    def copy_processor(folder: Any, source: Any, args: Any) -> None:
        new.vlm_files.save_processor(folder, source, args.image_target_size)

    def compute(self: Any, media: Any, tiles: Any) -> Any:
        features = self.features({media: tiles}, self.mesh.alone)
        self.writer.wait()
        return features

    return {
        "read_config": lambda config: (new.vlm_files.tower_config(config), new.vlm_files.decoder_config(config)),
        "count_flops": lambda config, samples, args, adapted: flops(config, args, adapted).of_samples(samples),
        "plan_picture": lambda path, side, args: new.tiling.picture_media(path, side, args.image_target_size),
        "choose_frames": lambda length, rate, args: new.tiling.pick_frames(length, rate, choice(args)),
        "read_mixture": lambda path, args: new.mixtures.parse_mixture(path, data_folder(args)),
        "read_subset": lambda entry, beside, args: new.mixtures.parse_entry(entry, beside, data_folder(args)),
        "find_subsets": lambda path, flag, args: new.mixtures.subsets_of(path, flag, data_folder(args)),
        "load_data": lambda chat, args: tuple(map(list, new.sample_cache.open_data(chat, args))),
        "load_rewards": lambda args: new.rewards.add_up(args.reward, args.reward_weights),
        "split_batch": lambda batch, mesh: batch.shard(mesh),
        "in_words": lambda n: importlib.import_module("num2words").num2words(n),
        "plan_video": plan_video,
        "sample_flops": sample_flops,
        "draw_answers": draw_answers,
        "generate": generate,
        "locate": locate,
        "copy_processor": copy_processor,
        "ImageFeatures.compute": compute,
    }


def train_cogvideox_wrappers(cog: Any) -> dict[str, Any]:
    def read_clips(path: Any, flag: str, cache: Any, args: Any, mesh: Any) -> list:
        return new.clip_lists.read_list(path, flag, cog.read_clip, cache, args, mesh)

    t5_keys = ["relative_attention_num_buckets", "relative_attention_max_distance", "layer_norm_epsilon"]
    return {
        "camera_path": lambda name, args: cog.poses_along(name, args.train_resolution[0], args.camera_scale),
        "read_clips": read_clips,
        "TRANSFORMER_DEFAULTS": dataclasses.asdict(new.cogvideox_files.TransformerConfig()),
        "VAE_DEFAULTS": dataclasses.asdict(new.vae.VaeConfig()),
        "T5_DEFAULTS": {key: getattr(new.t5.T5Config, key) for key in t5_keys},
    }


WRAPPERS = {
    "kernels": kernels_wrappers,
    "dist": dist_wrappers,
    "train_gpt2": train_gpt2_wrappers,
    "train_vlm": train_vlm_wrappers,
    "train_cogvideox": train_cogvideox_wrappers,
}


def keep_old_names(names: dict[str, Any], file: str) -> None:
    """`names` are the globals of the top-level `file`, or of a fork's copy of it."""
    wrappers = WRAPPERS[file](Namespace(names))
    wrappers = add_old_members(names, OLD_MEMBERS.get(file, {}), wrappers)
    OldNames(names, OLD_NAMES[file], OLD_IMPORTS[file], wrappers).install()
