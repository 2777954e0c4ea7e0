# Each English sentence, as the code writes it, and its Chinese. The first that matches counts.
# {phrase} is translated in its turn. Any other slot stays as it is.

# Baselines
float: 浮点模型
"float {host}": "浮点 {host}"
the float pipeline: 浮点产线
ONNX Runtime float32, simplified as the result is: ONNX Runtime float32（计算图同样简化）

# Tasks
language model: 语言模型
sequence classification: 文本分类
token classification: 序列标注
span extraction: 片段抽取
information extraction: 信息抽取
multi-label classification: 多标签分类
text embedding: 文本向量
ranking: 排序
text to text: 文本生成
document reading: 文档识别
output error: 输出误差
features: 特征
top-1: 图像分类
text match: 文字识别
page reading: 整页文字识别
box F-score: 检测框 F 值
table structure: 表格结构
formula edit similarity: 公式编辑相似度
embedding cosine: 向量余弦相似度
mask overlap: 掩码重合度

# Units of a loss
"% perplexity": 困惑度升幅，%
"% output error": 输出误差，%
"estimated {phrase}": "{phrase}，估计值"
points of accuracy: 准确率，百分点
points of character accuracy: 字符准确率，百分点
points of F1: F1，百分点
points of agreement: 一致率，百分点
points of cosine: 余弦相似度，百分点
points of rank correlation: 排序相关系数，百分点

# Data
built-in text: 内置文本
built-in data: 内置数据
the built-in pages: 内置页面
the data given: 传入的数据
YOUR_DATA: 你的数据
random input (no data was given): 随机输入（未提供数据）
random tokens (the model has no tokenizer): 随机 token（模型没有分词器）
"what reaches it from {phrase}": "{phrase}，取传到该模块的部分"
"{phrase}, held out": "{phrase}（留出的部分）"
"{phrase}, which also calibrated it": "{phrase}（同时用于校准）"

# Notes
? "No calib was given, so it was calibrated on built-in pages, in Chinese and English.
  Your own pages do better: give a folder of images or a PDF as calib."
: 未提供 calib，因此用内置的中英文页面校准。用自己的页面效果更好：把图片目录或 PDF 作为 calib。
The result loads, but there was no data to compare it on. Give --eval.: 结果可以加载，但没有数据可供对比。请提供 --eval。
Each stage was checked, but there is no measure for this pipeline's own results.: 各模块均已检验，但这条产线的最终结果没有可用的指标。
Even on random input, the result is far from float.: 即使在随机输入上，结果也与浮点模型相差很大。
Evaluated by itself, its loss is serious.: 单独评估时，该模块的精度损失严重。
The result is no smaller than its source.: 结果不比原模型小。
"The quantized model is no faster than {baseline} on this machine.": "在本机上，量化模型不比 {baseline} 快。"
"The quantized model is slower than {baseline} on this machine: it runs at {share} of its speed.": "在本机上，量化模型比 {baseline} 慢，速度只有它的 {share} 倍。"
"Weight-only storage makes the file smaller, and the model no faster: it still computes in float32.": 只量化权重能减小文件，但不能提速：计算仍是 float32。
"int8 itself makes the model no faster on this machine: the gain comes from simplifying the graph.": 在本机上 int8 本身没有带来提速，提速来自计算图的简化。
No layer is large enough to run faster in int8, so only the weights are stored as int8.: 各层都太小，int8 计算不会更快，因此只把权重存为 int8。
"To stay close to float, {count} of its {total} layers compute in float.": "为了接近浮点精度，{total} 层中有 {count} 层以浮点计算。"
? "{count} of the {total} evaluation samples also calibrated the model, so the figures may flatter it.
  Evaluate on other data."
: "{total} 个检验样本中有 {count} 个也用于校准，指标可能偏高。请换用其他数据检验。"
"The calibration data has only {count} distinct token(s), so expect no gain over round-to-nearest.": "校准数据只有 {count} 种 token，效果不会好于直接舍入。"
The model has no tokenizer to read calibration text with, so it was rounded to nearest.: 模型没有分词器，无法读取校准文本，因此直接舍入。
The calibration data went unused, because this recipe needs none.: 该方案不需要校准，校准数据未被使用。
"The scale search of {names} was skipped, because {phrase}.": "跳过了 {names} 的缩放系数搜索，原因：{phrase}。"
The model's blocks do not run apart from each other, so it was calibrated whole.: 模型的各个块无法单独运行，因此整体校准。
No sample page reached it, so it was quantized on the built-in pages.: 样例页面都没有经过该模块，因此用内置页面量化。
"Paddle Inference fails on this model with oneDNN, which is its default. {phrase}": "Paddle Inference 默认启用 oneDNN，此时无法运行该模型。{phrase}"
"Paddle Inference computes wrongly on this model with oneDNN, which is its default. {phrase}": "Paddle Inference 默认启用 oneDNN，此时该模型的结果有误。{phrase}"
Where you make its Config yourself, call config.disable_onednn().: 自己创建 Config 时，请调用 config.disable_onednn()。
"No loader reads these, so the result does not have them: {names}.": "没有加载器会读取这些文件，因此结果中不包含它们：{names}。"
"{name} holds none of your keys. Put them back where it says {mark}.": "{name} 中不含你的密钥。请在标有 {mark} 的位置填回。"
"It has no inference.yml, so its images were prepared as PP-OCR does for {task}.": "模型没有 inference.yml，因此按 PP-OCR 的方式（{task}）预处理图片。"
It holds no dictionary, so its answers are shown in stand-in characters.: 模型不含字典，因此其输出用替代字符显示。
It was finished with the scales that its training learned, and is compared with its own unrounded weights.: 使用训练中学到的缩放系数完成量化，对比对象是它自己未舍入的权重。
it is built at its first use, and is no static model: 它在首次使用时才创建，而且不是静态图模型
it is built at its first use, and its files cannot be had now: 它在首次使用时才创建，目前无法获取其文件
"{name} has nothing to quantize ({phrase})": "{name} 没有可量化的层（{phrase}）"
"It runs on ONNX Runtime, since our kernels compute it wrongly: {cause}.": "本插件的算子对该模型计算有误，因此改用 ONNX Runtime：{cause}。"
It computes in int8 in PaddleX, PaddleOCR and open_session, where this package is installed. For int8 on ONNX Runtime alone, quantize with --static-activations.: 装有本插件时，它在 PaddleX、PaddleOCR 和 open_session 中以 int8 计算。若要只用 ONNX Runtime 以 int8 运行，请在量化时加上 --static-activations。
"Skipped {what}": "已跳过 {what}"
"{stage} stays in float: {phrase}.": "{stage} 保持浮点：{phrase}。"
no sample page reached it: 样例页面都没有经过该模块
the built-in pages do not suit it, so give calib: 内置页面不适合该模块，请提供 calib
the built-in pages cannot check it, so give calib: 内置页面无法检验该模块，请提供 calib
its activations need ranges from your own pages: 它的激活值范围需要用你自己的页面来确定
it is a static model, which this recipe does not suit: 它是静态图模型，不适用该方案
"{stage} runs on a server, so it is left as it is.": "{stage} 在服务器上运行，因此保持不变。"
"{stage} is a dynamic model, so it is quantized on each load, without data.": "{stage} 是动态图模型，每次加载时量化，不使用数据。"
"{stage} is stored in w8a16, which is no faster: {cause}.": "{stage} 以 w8a16 保存，不会更快：{cause}。"
"GPTQ raised its damping {count}-fold": "GPTQ 把阻尼提高到了 {count} 倍"
fell back to round-to-nearest, because no calibration batch reached it: 校准数据没有经过该层，改为直接舍入
fell back to round-to-nearest, because every token gave the same input: 所有 token 的输入都相同，改为直接舍入

# Why a layer stays in float
a task's output layer is tiny, and decides the answer: 任务的输出层很小，而且直接决定结果
the model reads this weight directly: 模型直接读取该权重
convolutions stay in float in this host's models: 这类模型的卷积保持浮点
its weight is computed at each call, as weight_norm and spectral_norm do: 它的权重在每次调用时计算（如 weight_norm 和 spectral_norm）
"{kind} has a forward of its own, and not {base}'s": "{kind} 使用自己的 forward，而不是 {base} 的"
"{kind} layers are not supported": "不支持 {kind} 层"
"it shares its weight with {other}, which stays in float": "与保持浮点的 {other} 共用权重"
"excluded by {pattern}": "被 {pattern} 排除"
not among the included layers: 不在指定的层之中
raised to float for the budget: 为满足限额而保持浮点
int8 would make it no faster, and its weights are few: int8 不会更快，而且权重很少
quantizing it moves the output too far: 量化该层会使输出偏差过大
no chosen operator reads it as its weight: 所选的算子都不以它为权重

# How a model runs
fused: 融合
layer-by-layer: 逐层
"every {family} block runs in one native call": "{family} 的所有块由 C++ 算子一次算完"
"every block of the {family} encoder runs in one native call, and its decoder layer by layer": "{family} 编码器的所有块由 C++ 算子一次算完，解码器逐层运行"
the vision encoder's blocks run in one native call, and so do the decoder's: 视觉编码器和解码器各由 C++ 算子一次算完
the decoder's blocks run in one native call, and the vision encoder's layer by layer: 解码器由 C++ 算子一次算完，视觉编码器逐层运行
convolutions run on our kernels, and other operators on the engine: 卷积由本插件的 C++ 算子计算，其余算子由推理引擎计算
"{family} has no fused path": "{family} 没有融合实现"
"{name} (the slow path: {phrase})": "{name}（慢速实现：{phrase}）"
distillation: 蒸馏
cross-entropy: 交叉熵

# Formats
"int{bits}, per channel": "int{bits}，逐通道"
"{phrase}, rotated": "{phrase}，已旋转"
"int{bits}, groups of {size}": "int{bits}，每组 {size} 个"
"int{bits} weights, float activations": "int{bits} 权重、浮点激活"
"int{bits} weights, dynamic int8 activations": "int{bits} 权重、动态 int8 激活"
"int{bits} weights, dynamic uint8 activations": "int{bits} 权重、动态 uint8 激活"
"int{bits} weights, uint8 activations": "int{bits} 权重、uint8 激活"

# A stage's or a layer's own note
"{name}: {phrase}": "{name}：{phrase}"
